"""Can the check of the streams' order fail? Each wait in launcher's source is left out in turn."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.standin.cuda_standin import WAITS

CHECKOUT = Path(__file__).parents[2]
QUICKEST_FIRST = [f"tests/gpu/test_{name}.py" for name in ("training", "costs", "faults")]


def places_of_waits():
    return [
        f"{path.relative_to(CHECKOUT)}:{node.func.end_lineno}"
        for path in sorted((CHECKOUT / "launcher").rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in WAITS
    ]


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("place", places_of_waits())
def test_a_test_fails_without_the_wait(standin, place):
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=line", "-m", "gpu and not long", *QUICKEST_FIRST]
    environment = os.environ | {"STANDIN_LEAVE_OUT": place}
    done = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == pytest.ExitCode.TESTS_FAILED
