import functools
import os
import subprocess
from pathlib import Path

import pytest

from tests.contract.commands import python
from tests.formats.examples import COMMITS, finding

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Gives a folder with the code of a release, from the history."""

    @functools.cache
    def code_of(number):
        commit, git = COMMITS[number], ["git", "-C", CHECKOUT, "-c", f"safe.directory={CHECKOUT}"]
        archive = subprocess.run([*git, "archive", commit, "launcher", "jobs", "configs"], capture_output=True)
        if archive.returncode:
            refuse = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            refuse(f"This needs commit {commit[:7]}: run `git fetch --unshallow`. {archive.stderr.decode()}")
        folder = tmp_path_factory.mktemp("release")
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        # If today's launcher came first, the tests would compare it with itself.
        where = python("-c", "import launcher; print(launcher.__file__)", cwd=folder.parent, **finding(folder))
        assert where.startswith(str(folder))
        return folder

    return code_of
