import pytest

from tests.contract.trials import Oracles


@pytest.fixture(scope="session")
def oracles(tmp_path_factory):
    return Oracles(tmp_path_factory.mktemp("oracles"))
