"""What a resumed Hugging Face Trainer has seen, beside an undisturbed one."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from launcher.integrations.transformers import LauncherCallback
from tests.contract.commands import command
from tests.support.attempts import STOPPED, attempt, new_run, term

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Numbers(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"x": torch.tensor([float(index)]), "labels": 1.0}


class Model(nn.Module):
    def __init__(self, seen, stop_at):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(1, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.seen, self.stop_at = seen, stop_at

    def forward(self, x, labels):
        if self.training:
            self.seen.append(x.flatten().int().tolist())
            if len(self.seen) == self.stop_at:
                term()
        return {"loss": (self.network(x).flatten() - labels).square().mean()}


def train(folder, seen, data, stop_at=None, **options):
    torch.manual_seed(0)
    settings = {"per_device_train_batch_size": 2, "learning_rate": 0.05, "eval_strategy": "epoch", "logging_steps": 1}
    arguments = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, report_to="none", **settings | options)
    trainer = Trainer(Model(seen, stop_at), arguments, train_dataset=data, eval_dataset=Numbers())
    trainer.add_callback(LauncherCallback(trainer))
    output = trainer.train()
    weights = torch.cat([parameter.flatten() for parameter in trainer.model.parameters()]).tolist()
    evaluations = [line["step"] for line in trainer.state.log_history if "eval_loss" in line]
    best = trainer.state.best_model_checkpoint and str(Path(trainer.state.best_model_checkpoint).relative_to(folder))
    return {"batches": seen, "steps": output.global_step, "evaluations": evaluations, "weights": weights, "best": best}


def both(run, stops, data, **options):
    """The results with and without the stops."""
    seen, folder = [], run.with_name("output")
    for stop in stops:
        assert attempt(run, train, folder, seen, data, stop, **options) == STOPPED
    return attempt(run, train, folder, seen, data, **options), train(run.with_name("straight"), [], data, **options)


def test_a_limit_of_steps_and_the_trainers_own_handler(run):
    resumed, straight = both(run, [1, 6], Numbers(), max_steps=6, enable_jit_checkpoint=True)
    assert resumed == straight and resumed["steps"] == 6


def test_its_model_is_exported_as_a_folder_for_from_pretrained(run, tmp_path):
    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1))
    arguments = TrainingArguments(tmp_path / "output", use_cpu=True, disable_tqdm=True, report_to="none", max_steps=2)
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}])
    trainer.add_callback(LauncherCallback(trainer))
    attempt(new_run(run), trainer.train)
    folder = tmp_path / "folder"
    command("export", run, "--pretrained", "--out", folder, cwd=tmp_path)
    assert {path.name for path in folder.iterdir()} == {"config.json", "generation_config.json", "model.safetensors"}
    torch.testing.assert_close(GPT2LMHeadModel.from_pretrained(folder).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_users_own_checkpoints_are_left_alone(run):
    options = {"save_steps": 5, "save_total_limit": 2, "save_only_model": True}
    resumed, straight = both(new_run(run, checkpoint={"every_steps": 3}), [7], Numbers(), **options)
    names = [sorted(path.name for path in run.with_name(name).iterdir()) for name in ("output", "straight")]
    assert resumed == straight and names == [["checkpoint-10", "checkpoint-12"]] * 2


def test_the_best_model_is_loaded_at_the_end_though_we_have_saved_its_step_too(run):
    options = {"save_strategy": "best", "load_best_model_at_end": True, "metric_for_best_model": "loss"}
    resumed, straight = both(run, [4], Numbers(), greater_is_better=True, **options)
    assert resumed == straight and straight["best"] == "checkpoint-4"
