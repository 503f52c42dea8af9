"""The language model: its stream, its perplexity, and its run under FSDP through a preemption."""

import math
from itertools import islice
from pathlib import Path

import pytest
import torch

import launcher
from jobs.language_model import LanguageModel
from jobs.language_model.model import Transformer
from jobs.language_model.text import END, IGNORED, PackedText
from tests.support.ranks import complete_on_ranks
from tests.support.runs import assert_resumes_exactly, attempts, last_checkpoint, make_run, wait_for_state
from tests.support.training import column, notes
from tests.support.waiting import wait_until

CONFIGS = Path(__file__).parents[1] / "configs" / "language_model"
TINY = {"params": {"width": 16, "depth": 2, "heads": 2, "context": 8}, "train.batch_size": 6}


def texts(folder):
    (folder / "text").mkdir()
    (folder / "text" / "counting.txt").write_text("abac" * 300)
    (folder / "val.txt").write_text("abac" * 11)
    return {"params.train": folder / "text", "params.val": folder / "val.txt"}


def test_every_token_is_a_target_once_and_a_position_comes_back(tmp_path):
    (tmp_path / "a").write_bytes(bytes(range(100)))
    (tmp_path / "empty").touch()
    stream = PackedText([tmp_path / "a", tmp_path / "empty", "é!".encode()], 3, shuffle=True)
    inputs, targets = (torch.cat(each) for each in zip(*stream, strict=True))
    assert sorted(targets[targets != IGNORED].tolist()) == sorted([*range(100), *"é!".encode(), END, END])
    assert inputs[1:105].tolist() == targets[:104].tolist()
    list(islice(stream, 7))
    stream.load_state_dict(stream.state_dict())
    assert torch.cat([target for _, target in stream]).tolist() == targets[21:].tolist()


def test_only_plain_text_outside_hidden_folders_is_read(tmp_path):
    folder = tmp_path / ".cache" / "texts [1]"
    for name, text in {"more/a.txt": "a", ".git/config": "b", ".notes": "c"}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    job = LanguageModel(LanguageModel.Params(train=folder, context=2))
    assert [targets.tolist() for _, targets in job.train_data()] == [[ord("a"), END]]
    (folder / "windows.txt").write_text("a", encoding="utf-16")
    with pytest.raises(launcher.UserError, match=r"windows\.txt is not plain text"):
        job.train_data()


def test_no_position_sees_a_later_token():
    net, tokens = Transformer(10, 4, 8, 1, 2), torch.tensor([[1, 2, 3, 4], [1, 2, 5, 6]])
    logits = net(tokens)
    torch.testing.assert_close(logits[0, :2], logits[1, :2])
    assert not torch.allclose(logits[0, 2], logits[1, 2])


@pytest.mark.slow
def test_it_learns_what_a_bigram_model_cannot_and_resumes_exactly(tmp_path):
    settings = (
        TINY
        | texts(tmp_path)
        | {"train.steps": 150, "optimizers.default": {"lr": 0.01, "schedule": {"warmup_steps": 5}}}
    )
    run = assert_resumes_exactly(tmp_path, settings, CONFIGS / "demo.yaml", steps=(7, 25))
    [model], [bigram], [loss] = (
        column(run, f"val/unseen/{key}") for key in ("perplexity", "bigram_perplexity", "loss")
    )
    assert model == pytest.approx(math.exp(loss)) and model < bigram and bigram > 2**0.5
    assert min(column(run, "speed/tokens_per_second")) > 0 and not notes(run)


@pytest.mark.slurm
@pytest.mark.long
def test_three_sharded_ranks_go_through_a_preemption_to_the_same_bits(cluster, tmp_path, run):
    (tmp_path / "waiting.py").write_text(
        "import os, time, launcher\n"
        "class Waiting(launcher.Callback):\n"
        "    def on_step_start(self):\n"
        "        if self.progress.step == 3 and self.is_first_rank and 'SLURM_JOB_ID' in os.environ:\n"
        f"            open('{tmp_path}/waits', 'w').close()\n"
        "            while not launcher.core.signals.StopSignals.listening.received():\n"
        "                time.sleep(0.05)\n"
    )
    settings = TINY | texts(tmp_path) | {"train.steps": 6, "callbacks": [{"name": f"{tmp_path}/waiting.py:Waiting"}]}
    launcher.submit("language_model/sharded", settings, nodes=3, run_dir=run)
    wait_until((tmp_path / "waits").exists, "the fourth step")
    cluster.preempt()
    wait_for_state(run, "completed")
    assert attempts(run) == [(0, 4, "preempted"), (4, 6, "completed")]
    straight = complete_on_ranks(make_run(tmp_path / "straight", settings, CONFIGS / "sharded.yaml"), 3)
    ours, theirs = (dict(last_checkpoint(each)["model"]) for each in (run, straight))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
