"""Running the command line in this process."""

from typer.testing import CliRunner

from logitsieve.cli import app

CHAIN = "Ban([0]) | TopK(50) | Mirostat(4)"


def run(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


def assert_refused(result, words):
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("error: ")
    assert words in result.stderr


PLUGIN = '''
from dataclasses import dataclass
import numpy as np
import logitsieve as ls

@dataclass(frozen=True)
class Only(ls.Stage):
    """Keep one id."""
    token: int
    def apply(self, logits, context):
        return np.where(np.arange(len(logits)) == self.token, logits, -np.inf)
'''
