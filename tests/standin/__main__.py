"""Runs a command with stand-in GPUs: `python -m tests.standin pytest -m gpu`."""

import os
import sys

from tests.standin.building import BuildError, environment

if len(sys.argv) < 2:
    sys.exit(__doc__)
try:
    os.environ["PATH"] = f"{environment() / 'bin'}{os.pathsep}{os.environ['PATH']}"
except BuildError as error:
    sys.exit(str(error))
os.execvp(sys.argv[1], sys.argv[1:])
