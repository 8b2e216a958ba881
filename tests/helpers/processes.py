"""Running code in a new Python process."""

import os
import subprocess
import sys
import textwrap


def python(code, **variables):
    """A variable of None is taken out of the environment."""
    environment = {k: str(v) for k, v in (os.environ | variables).items() if v is not None}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
