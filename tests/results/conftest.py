import pytest
from typer.testing import CliRunner

from launcher.cli import app


@pytest.fixture
def command(tmp_path, monkeypatch):
    """The output of a command that runs in this process, in the test's folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run
