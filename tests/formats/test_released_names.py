import shutil

import pytest

from tests.contract.commands import python
from tests.formats.examples import COMMITS, HERE, copy_site, finding

pytestmark = pytest.mark.slow


def run_program(number, folder, **variables):
    site = copy_site(number, folder / "site")
    shutil.copytree(HERE / f"release-{number}" / "program", site / "program")
    assert python("program/main.py", cwd=site, **variables).endswith("All is as released.\n")


@pytest.mark.parametrize("number", COMMITS)
def test_a_program_that_uses_every_released_name_command_flag_and_key_still_works(number, tmp_path):
    run_program(number, tmp_path, WARM_IMPORTS="lightning transformers.trainer")


@pytest.mark.long
def test_the_latest_program_asks_for_nothing_that_its_release_lacked(tmp_path, release):
    run_program(max(COMMITS), tmp_path, **finding(release(max(COMMITS))))
