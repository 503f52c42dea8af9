"""What people do for speed on a GPU changes nothing of the promise."""

import pytest

from tests.contract.commands import STOPPED, attempts, command, curves
from tests.contract.trials import Program, Trial

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.real_gpu("cuDNN, Triton and CUDA graphs")]

TUNINGS = [
    "bf16 fused workers persistent",
    "fp16 fused recomputed",
    "fp16 workers prefetched",
    "bf16 compiled",
    "compiled reduce-overhead",
    "graph",
    "lstm",
    "lstm recomputed",
]


@pytest.mark.parametrize("tunings", TUNINGS)
def test_a_stop_an_exception_and_a_kill_change_no_bit(tunings, oracles, tmp_path):
    trial = Trial(program := Program(f"tuned.py {tunings}", 1, "cuda"), tmp_path)
    faults = "term:0:forward:3 raise:0:forward:8 kill:0:updated:14"
    trial.start("checkpoint.every_steps=6", "log.every_steps=1", faults=faults, code=STOPPED)
    trial.resume(faults=faults)
    assert [reason for _, _, reason in attempts(trial.run)] == ["signal", "crashed", "killed", "completed"]
    trial.assert_ends_as(plain := oracles.plain(program))
    assert [line["loss"] for line in curves(trial.run)] == plain.observed("final")["losses"].tolist()
    assert attempts(trial.run)[2][0] == 7 - (tunings == "graph")  # its updates are seen only by a save


def test_verify_passes_an_rnn_with_dropout(tmp_path):
    trial = Trial(Program("tuned.py lstm", 1, "cuda"), tmp_path)
    words = ["verify", "--local", "--gpus", "1", "--steps", "12", "--", "python", "tuned.py", "lstm"]
    assert "The same, bit for bit" in command(*words, cwd=trial.project, **trial.variables)
