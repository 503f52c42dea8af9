"""A Lightning project with Hydra and a PEFT fine-tune, as their users write them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import launcher
from tests.integrations.conftest import has_been_signalled
from tests.support.runs import attempts, wait_for_state
from tests.support.scripts import log_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

LORA = """--output_dir out --use_cpu --report_to none --disable_tqdm true --learning_rate 0.02 --warmup_steps 4
    --per_device_train_batch_size 4 --gradient_accumulation_steps 2 --num_train_epochs 5 --gradient_checkpointing
    --eval_strategy epoch --save_strategy epoch --save_total_limit 2 --load_best_model_at_end --logging_steps 7"""
ARGUMENTS = {"classifier": [], "lora": LORA.split()}


@pytest.fixture(params=ARGUMENTS)
def project(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name("projects") / request.param, tmp_path / request.param)


def test_it_passes_verify(project, cli):
    words = ("python", "train.py", *ARGUMENTS[project.name])
    assert "The same, bit for bit" in cli("verify", "--local", "--steps", 24, "--", *words, cwd=project).stdout


@pytest.mark.slurm
def test_it_ends_as_without_launcher_after_two_preemptions(project, cluster, run, cli, pauses):
    def is_live():
        assert launcher.status(run)["state"] in ("pending", "running"), log_of(run)
        return True

    words, ranks = ["train.py", *ARGUMENTS[project.name]], 2 if project.name == "classifier" else 1
    words += ["trainer.num_nodes=2", "hydra.run.dir=out/${now:%H%M%S}"] if ranks == 2 else []
    plain, variables = shutil.copytree(project, run.with_name("plain")), dict(os.environ)
    del variables["PAUSES"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    alone = [
        sys.executable,
        *torchrun * (ranks - 1),
        *words,
        *["trainer.num_nodes=1", "+trainer.devices=2"] * (ranks - 1),
    ]
    subprocess.run(alone, cwd=plain, env=variables, check=True)

    flags = ("--nodes", ranks, "--procs", 1, "--partition", "grace", "--run-dir", run)
    cli("run", *flags, "--", "python", *words, cwd=project)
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
