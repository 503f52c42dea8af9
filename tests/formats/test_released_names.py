import shutil
import subprocess
import sys

import pytest

from tests.formats.examples import STORED


@pytest.mark.slow
def test_a_program_that_uses_every_released_name_command_flag_and_key_still_works(site):
    shutil.copytree(STORED / "program", site / "program")
    done = subprocess.run([sys.executable, "program/main.py"], cwd=site, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("All is as released.\n")
