"""A GPT's loop, a Lightning project with Hydra and a PEFT fine-tune, as their users write them."""

import shutil
from pathlib import Path

import pytest
import torch

import launcher
from tests.integrations.conftest import has_been_signalled
from tests.support.runs import attempts, wait_for_state
from tests.support.scripts import log_of
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.long,
    pytest.mark.parametrize(
        "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.real_gpu("fused attention")])]
    ),
]

LORA = """--output_dir out --report_to none --disable_tqdm true --learning_rate 0.02 --warmup_steps 4
    --per_device_train_batch_size 4 --gradient_accumulation_steps 2 --num_train_epochs 5 --gradient_checkpointing
    --eval_strategy epoch --save_strategy epoch --save_total_limit 2 --load_best_model_at_end --logging_steps 7"""


@pytest.fixture(params=["gpt", "classifier", "lora"])
def project(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name("projects") / request.param, tmp_path / request.param)


@pytest.fixture
def words(project, device):
    arguments = {
        "gpt": ["--iters", 48, "--device", device],
        "classifier": [f"trainer.accelerator={device}", "+trainer.devices=1"],
        "lora": [*LORA.split(), "--use_cpu" if device == "cpu" else "--bf16"],
    }
    return ["train.py", *arguments[project.name]]


def test_it_passes_verify(project, words, device, cli):
    flags = ("--local", "--steps", 24, *["--gpus", 1] * (device == "cuda"))
    assert "The same, bit for bit" in cli("verify", *flags, "--", "python", *words, cwd=project).stdout


@pytest.mark.slurm
def test_it_ends_as_without_launcher_after_two_preemptions(project, words, device, cluster, run, cli, request):
    def is_live():
        assert launcher.status(run)["state"] in ("pending", "running"), log_of(run)
        return True

    nodes = 1 if project.name == "lora" else 2
    words += ["trainer.num_nodes=2", "hydra.run.dir=out/${now:%H%M%S}"] if project.name == "classifier" else []
    cluster.torchrun(nodes, *words, cwd=(plain := shutil.copytree(project, run.with_name("plain"))))

    pauses = request.getfixturevalue("pauses")
    flags = ("--nodes", nodes, "--procs" if device == "cpu" else "--gpus", 1, "--partition", "grace")
    cli("run", *flags, "--run-dir", run, "--", "python", *words, cwd=project)
    for attempt, update in enumerate((20, 45), 1):
        pauses.arrival(update, is_live)
        cluster.preempt()
        wait_until(lambda attempt=attempt: has_been_signalled(run, attempt), "SLURM's signal")
        pauses.release(update)
    wait_for_state(run, "completed")
    assert [reason for _, _, reason in attempts(run)] == ["preempted", "preempted", "completed"]
    result, expected = (torch.load(folder / "result.pt") for folder in (project, plain))
    assert result.pop("best_file", None) == expected.pop("best_file", None) and result.get("epochs", 0) < 30
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
