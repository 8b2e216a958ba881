"""`logitsieve stages`."""

from commands import run

from logitsieve.stages.base import STAGES


def test_stages_lists_them_all(plugin):
    listing = run("stages", "--plugin", plugin).stdout
    for name, cls in STAGES.items():
        assert f"  {name}(" in listing
        assert all(
            f"{parameter}: {domain}" in listing for parameter, domain in cls.domains().items()
        )
    assert "Only(token)\n    Keep one id." in listing
