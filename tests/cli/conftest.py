"""A plugin file, and `generate` on the tiny model."""

import pytest
from commands import CHAIN, PLUGIN, run


@pytest.fixture
def generate(model_folder):
    def call(*arguments, chain=CHAIN, **options):
        common = ["--model", model_folder, "--chain", chain, "--max-tokens", 30]
        return run("generate", *common, *arguments, **options)

    return call


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    return tmp_path / "mine.py"
