import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.formats.examples import RELEASE, copy_site, finding

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def site(tmp_path):
    return copy_site(tmp_path / "site")


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder with the released code, from the history."""
    git = ["git", "-C", CHECKOUT, "-c", f"safe.directory={CHECKOUT}"]
    archive = subprocess.run([*git, "archive", RELEASE, "launcher", "jobs", "configs"], capture_output=True)
    if archive.returncode:
        refuse = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        refuse(f"This needs commit {RELEASE[:7]}: run `git fetch --unshallow`. {archive.stderr.decode()}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    # If an installed launcher came first, the tests would compare today's code with itself.
    where = [sys.executable, "-P", "-c", "import launcher; print(launcher.__file__)"]
    assert subprocess.check_output(where, env=finding(folder), text=True).startswith(str(folder))
    return folder
