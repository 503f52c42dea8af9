"""checkpoint.best for each way in, and `--best`."""

import json
import os

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import launcher
from launcher import UserError
from launcher.actions.comparing import best_checkpoint
from launcher.integrations import lightning, transformers
from launcher.job.weights.files import read_trained
from launcher.runs.directory import Run
from tests.support.attempts import STOPPED, attempt, attempt_on, new_run, term
from tests.support.extras import Line
from tests.support.training import notes, train

pytestmark = pytest.mark.filterwarnings("ignore")


class Counter(nn.Module):
    """Under SGD at a rate of 1, its weight is the number of updates. Its validation is at its best after four."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, x=None, labels=None):
        return {"loss": -self.weight if self.training else (self.weight - 4).abs()}


def update(model, optimizer, stop_at, now=True):
    model.train()()["loss"].backward()
    if now:
        optimizer.step()
        optimizer.zero_grad()
    if model.weight == stop_at:
        term()


def in_steps(stop_at=None, accumulate=1):
    optimizer = torch.optim.SGD((model := Counter()).parameters(), 1)
    session = launcher.Session(model=model, optimizer=optimizer)
    for step in session.steps(10):
        update(model, optimizer, stop_at, now=(step + 1) % accumulate == 0)
        if int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            session.log(eval_loss=model.eval()()["loss"], height=model.weight)


def in_epochs(stop_at=None):
    optimizer = torch.optim.SGD((model := Counter()).parameters(), 1)
    session = launcher.Session(model=model, optimizer=optimizer)
    for _ in session.epochs(5):
        for _ in session.batches(range(2)):
            update(model, optimizer, stop_at)
        session.log(eval_loss=model.eval()()["loss"])


class Lit(L.LightningModule, Counter):
    forward = Counter.forward

    def training_step(self, batch):
        if self.weight + 1 == self.stop_at:
            term()
        return self()["loss"]

    def validation_step(self, batch):
        self.log("eval_loss", self()["loss"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)


def in_lightning(stop_at=None):
    (model := Lit()).stop_at = stop_at
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = L.Trainer(max_epochs=5, accelerator="cpu", callbacks=[lightning.LauncherCallback()], **quiet)
    trainer.fit(model, DataLoader(range(2)), DataLoader(range(1)))


def in_transformers(stop_at=None):
    model, data = Counter(), [{"x": 0, "labels": 0}] * 5
    model.register_forward_pre_hook(lambda *_: term() if model.training and model.weight + 1 == stop_at else None)
    settings = {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {"per_device_train_batch_size": 1, "num_train_epochs": 2, "eval_strategy": "steps", "eval_steps": 2}
    arguments = TrainingArguments(
        f"{os.environ['LAUNCHER_RUN']}/out", use_cpu=True, report_to="none", disable_tqdm=True, **settings
    )
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:1])
    trainer.add_callback(transformers.LauncherCallback(trainer))
    trainer.train()


def best_of(run):
    _, step, weights = read_trained(best_checkpoint(run))
    return step, weights["weight"].item()


@pytest.mark.parametrize("script", [in_steps, in_epochs, in_lightning, in_transformers])
@pytest.mark.slow
def test_a_script_keeps_the_weights_of_its_best_result_through_a_stop(run, script):
    new_run(run, checkpoint={"best": "eval_loss", "keep": 1})
    assert attempt(run, script, stop_at=6) == STOPPED
    attempt(run, script)
    assert best_of(run) == (4, 4) and "checkpoint.best" not in notes(run)
    assert len(list(run.glob("checkpoints/step-*"))) == 2


@pytest.mark.slow
def test_the_result_may_come_from_any_rank(run):
    attempt_on(2, new_run(run, checkpoint={"best": "eval_loss"}), in_steps)
    assert best_of(run) == (4, 4)


def test_a_scripts_own_best_file_stays(run):
    (own := new_run(run) / "checkpoints/best.pt").parent.mkdir(exist_ok=True)
    own.write_text("mine")
    attempt(run, in_steps)
    assert own.read_text() == "mine"


def test_a_result_during_accumulation_is_passed_over_with_a_note(run):
    attempt(new_run(run, checkpoint={"best": "height"}), in_steps, accumulate=2)
    assert best_of(run) == (2, 2) and "while gradients accumulate" in notes(run)


def test_a_misspelt_result_is_named_and_a_changed_one_is_chosen_again(run):
    new_run(run, checkpoint={"best": "eval_los", "every_steps": 3, "keep": 9}, log={"every_steps": 1})
    attempt(run, in_steps, stop_at=7)
    with pytest.raises(UserError, match="no checkpoint with a value of eval_los"):
        best_checkpoint(run)
    config = Run(run).first_config.read_text()
    Run(run).first_config.write_text(config.replace("eval_los", "eval_loss"))
    attempt(run, in_steps)
    assert best_of(run) == (3, 3)

    attempt(other := new_run(run.with_name("other"), checkpoint={"best": "eval_los"}), in_steps)
    assert "Did you mean 'eval_loss'" in notes(other)


class Overshooting(Line):
    def forward(self, batch):
        return launcher.Output({"fit": (self.weight - 1).abs()})


def test_best_takes_the_best_checkpoint_of_a_sweeps_best_run(tmp_path, command):
    for lr in (0.3, 0.25, 0.7):
        settings = {"optimizers.default.lr": lr, "validation.every_steps": 1, "checkpoint.best": "val/same/loss"}
        train(tmp_path / "sweep" / str(lr), Overshooting, settings)
    (tmp_path / "sweep/sweep.json").write_text(json.dumps({"format": 1, "runs": ["0.3", "0.25", "0.7"]}))
    assert "step 4 of sweep/0.25" in command("export", "sweep", "--best")
    assert torch.load(tmp_path / "weights.pt")["weight"] == 1
    with pytest.raises(UserError, match="is a file"):
        command("export", "weights.pt", "--best")
    with pytest.raises(UserError, match=r"checkpoint\.best is not set"):
        command("eval", train(tmp_path / "plain", Line), "--best")


def test_a_value_that_was_never_saved_does_not_make_a_run_the_best(tmp_path):
    def script(values, after_the_loop):
        session = launcher.Session(model=Counter())
        for step in session.steps(3):
            session.log(val_loss=values[step])
        session.log(val_loss=after_the_loop)

    for name, *values in (("a", [0.9, 0.5, 0.8], 0.1), ("b", [0.9, 0.3, 0.8], 0.8)):
        attempt(new_run(tmp_path / name, checkpoint={"best": "val_loss"}), script, *values)
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 1, "runs": ["a", "b"]}))
    assert best_checkpoint(tmp_path).parents[1].name == "b"


@pytest.mark.long
@pytest.mark.slow
def test_eval_takes_the_best_checkpoint(run, cli):
    settings = {"optimizers.default.lr": 0.3, "validation.every_steps": 1, "checkpoint.best": "val/same/loss"}
    (train(run, Overshooting, settings) / "code").mkdir()
    cli("eval", run, "--best")
    [results] = run.glob("evals/*/results.json")
    assert json.loads(results.read_text())["step"] == 3
