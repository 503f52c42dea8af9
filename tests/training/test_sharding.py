"""FSDP against one rank, its checkpoints, and those of a frozen base."""

import copy
import json
import os
import pickle
import shutil
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import launcher
from launcher import Job, Output, UserError
from launcher.core import checkpoints
from launcher.core.checkpoints import checksum
from launcher.job.model.building import fill_whole, make_job
from launcher.job.weights.export import export_weights
from launcher.job.weights.files import read_weights, without_values
from launcher.runs.directory import Run
from launcher.runs.files import write_json
from tests.support.ranks import complete_on_ranks, train_on_ranks
from tests.support.runs import EXTRAS, LINE, attempts, last_checkpoint, make_run, start_cli
from tests.support.training import column, named, notes, train

slow = pytest.mark.slow


class Tied(Job):
    """Half of its samples have no labels, and their mean is NaN."""

    def __init__(self, params):
        super().__init__(params)
        self.embedding, self.head = nn.Embedding(7, 5), nn.Linear(5, 7, bias=False)
        self.layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(5), nn.Linear(5, 5), nn.Tanh()) for _ in range(2))
        self.head.weight = self.embedding.weight
        self.twin = copy.deepcopy(self.layers[1]).requires_grad_(False)

    def init_weights(self, module):
        for parameter in module.parameters(recurse=False):
            nn.init.normal_(parameter, std=0.5)

    def train_data(self):
        tokens = torch.randint(7, (21, 3), generator=torch.Generator().manual_seed(0))
        return TensorDataset(tokens, (torch.arange(21) % 2 == 0)[:, None] * torch.ones(3))

    def val_data(self):
        return {"some": torch.utils.data.Subset(self.train_data(), range(7)), "one": [self.train_data()[0]]}

    def forward(self, batch):
        tokens, mask = batch
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = hidden + layer(hidden)
        hidden = hidden + self.twin(hidden)
        losses = functional.cross_entropy(self.head(hidden).transpose(1, 2), (tokens + 1) % 7, reduction="none")
        return Output({"next": (losses * mask).sum() / mask.sum()}, weight=mask.sum())


SETTINGS = {
    "train": {"batch_size": 7, "micro_batch_size": 1, "steps": 5, "clip_grad_norm": 0.5},
    "optimizers.default": {"name": "adamw", "eps": 1e-3, "schedule": {"name": "multi_step", "milestones": [3]}},
    "callbacks": [{"name": "ema", "decay": 0.5}],
}
FSDP = SETTINGS | {"train.parallel": "fsdp"}


@pytest.fixture(scope="module")
def on_one_rank(tmp_path_factory):
    return train(tmp_path_factory.mktemp("one") / "run", Tied, SETTINGS)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return train(tmp_path_factory.mktemp("sharded") / "run", Tied, FSDP | {"checkpoint.every_steps": 1}, ranks=3)


def assert_alike(run, reference, **tolerance):
    ours, theirs = last_checkpoint(run), last_checkpoint(reference)
    torch.testing.assert_close(dict(ours["model"]), dict(theirs["model"]), **tolerance)
    torch.testing.assert_close(ours["callbacks"][0], theirs["callbacks"][0], **tolerance)
    for key in ("train/loss", "train/grad_norm", "val/some/loss", "val/one/loss"):
        assert column(run, key) == pytest.approx(column(reference, key), rel=1e-5)


@slow
def test_it_trains_as_one_rank_does_and_resumes_to_the_bit(run, sharded, on_one_rank):
    assert_alike(sharded, on_one_rank)
    assert_alike(train(run, Tied, FSDP, ranks=3, stops=[2]), sharded, rtol=0, atol=0)
    assert "shards" in last_checkpoint(sharded) and len(list(Run(sharded).checkpoint_parts.iterdir())) == 3
    job = launcher.load_job(sharded)
    torch.testing.assert_close(job.state_dict(), launcher.load_job(on_one_rank).state_dict())
    assert job.head.weight is job.embedding.weight and not notes(run)


@slow
def test_it_goes_on_from_ddp_on_other_ranks_in_groups_and_back(run, on_one_rank):
    stops = [*SETTINGS["callbacks"], {"name": f"{EXTRAS}:StopAt", "steps": [1, 2, 3]}]
    make_run(run, SETTINGS | {"job": named(Tied), "callbacks": stops}, LINE)
    config = json.loads((run / "config.json").read_text())
    grouped = {"parallel": "fsdp", "shard_over": 2, "checkpoint_activations": True}
    for ranks, changes in ((1, {}), (3, {"parallel": "fsdp"}), (4, grouped), (2, {})):
        write_json(run / "config.json", config | {"train": config["train"] | changes})
        train_on_ranks(run, ranks)
    assert [end for _, end, _ in attempts(run)] == [1, 2, 3, 5]
    assert_alike(run, on_one_rank)


@slow
def test_a_sharded_run_starts_from_and_evaluates_either_kind(tmp_path, sharded, on_one_rank):
    for source in (sharded, on_one_rank):
        settings = FSDP | {"job": named(Tied), "train.init_from": source, "validation.only": True}
        run = complete_on_ranks(make_run(tmp_path / source.parent.name, settings, LINE), 2)
        assert column(run, "val/some/loss") == pytest.approx(column(source, "val/some/loss")[-1:], rel=1e-5)


@slow
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.long), 2])
def test_eval_of_a_sharded_checkpoint_repeats_its_validation(run, sharded, ranks):
    flags = ["--new-code", "--local", "--procs", str(ranks), "--run-dir", str(run)]
    output, _ = (process := start_cli("eval", sharded, *flags)).communicate()
    assert process.returncode == 0, output
    for key in ("val/some/loss", "val/one/loss"):
        assert column(run, key) == pytest.approx(column(sharded, key)[-1:], rel=1e-5)


@slow
def test_its_weights_are_verified_once_and_checked_without_being_read(sharded, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "damage_in", verify := Mock(wraps=checkpoints.damage_in))
    export_weights(sharded, tmp_path / "out.safetensors")
    weights = launcher.load_job(sharded).state_dict()
    assert verify.call_count == 2
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), dict(weights), rtol=0, atol=0)
    outline = read_weights(sharded, empty=without_values)
    assert all(outline[key].is_meta and outline[key].shape == value.shape for key, value in weights.items())


@slow
def test_a_flipped_bit_in_a_shard_falls_back_and_its_metadata_runs_no_code(run, sharded, tmp_path):
    shutil.copytree(sharded, run)
    newest = torch.load(Run(run).checkpoint(5), weights_only=True)
    shard = run / "checkpoints" / newest["shards"] / "__1_0.distcp"
    whole = shard.read_bytes()
    shard.write_bytes(whole[:900] + bytes([whole[900] ^ 1]) + whole[901:])
    assert launcher.load_job(run).progress.step == 4

    class Trap:
        def __reduce__(self):
            return shutil.copyfile, (__file__, str(tmp_path / "sprung"))

    shard.write_bytes(whole)
    shard.with_name(".metadata").write_bytes(pickle.dumps(Trap()))
    newest["parts"] = {name: checksum(run / "checkpoints" / name) for name in newest["parts"]}
    torch.save(newest, Run(run).checkpoint(5))
    with pytest.raises(UserError, match=r"not safe to load: it names shutil.copyfile"):
        launcher.load_job(run)
    assert not (tmp_path / "sprung").exists()


class Forgetful(Tied):
    def init_weights(self, module):
        if not isinstance(module, nn.LayerNorm):
            super().init_weights(module)


def test_a_parameter_that_init_weights_leaves_out_is_named(run):
    with pytest.raises(UserError, match=r"has not filled layers.0.0.weight, layers.0.0.bias"):
        train(run, Forgetful)


class Heads(Job):
    """Sample 0 uses the first head and sample 1 the second. None uses the third."""

    def __init__(self, params):
        super().__init__(params)
        self.body, self.heads = nn.Linear(2, 2), nn.ModuleList(nn.Linear(2, 2) for _ in range(3))

    def blocks(self):
        return [self.body]

    def train_data(self):
        return [0, 1]

    def forward(self, batch):
        hidden = self.body(torch.ones(2))
        return Output({"fit": sum((self.heads[task](hidden) - task).square().sum() for task in batch) / len(batch)})


class HeadsAsBlocks(Heads):
    def blocks(self):
        return [self.body, *self.heads]


class AllHeadsRun(HeadsAsBlocks):
    def forward(self, batch):
        outputs = [head(self.body(torch.ones(2))) for head in self.heads]
        return Output({"fit": outputs[batch[0]].sum()})


HEADS = {"train": {"batch_size": 2, "steps": 3, "parallel": "fsdp"}, "optimizers.default.weight_decay": 0.5}


@slow
def test_heads_that_only_some_samples_use_train_as_on_one_rank(tmp_path):
    settings = HEADS | {"train.unused_parameters": True}
    runs = (train(tmp_path / str(ranks), Heads, settings, ranks) for ranks in (1, 2))
    torch.testing.assert_close(*(dict(last_checkpoint(run)["model"]) for run in runs))


@slow
@pytest.mark.parametrize(
    ("job", "unused", "message"),
    [
        (Heads, False, r"not on heads.*train.unused_parameters=true"),
        (HeadsAsBlocks, True, r"forward runs heads.\d. Leave .* out of blocks"),
        pytest.param(AllHeadsRun, False, r"the loss leaves out heads", marks=pytest.mark.long),
    ],
)
def test_what_fsdp_would_mix_up_is_refused(run, job, unused, message):
    with pytest.raises(RuntimeError, match=f"UserError.*{message}"):
        train(run, job, HEADS | {"train.unused_parameters": unused}, ranks=2)


class Distilled(Tied):
    def __init__(self, params):
        super().__init__(params)
        nn.init.zeros_(self.layers[0][1].weight)
        self.layers[1][1].bias.data.copy_(torch.arange(5.0))
        self.layers[1][1].weight = nn.Parameter(torch.eye(5))
        self.teacher = copy.deepcopy(self.layers).double()
        self.clones = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 1, 2), 2, enable_nested_tensor=False)


def test_what_init_has_set_or_copied_stays_so():
    fill_whole(job := make_job(Distilled, None))
    assert not job.layers[0][1].weight.any() and job.layers[1][1].bias.tolist() == [0, 1, 2, 3, 4]
    assert torch.equal(job.layers[1][1].weight, torch.eye(5)) and job.layers[0][0].weight.std() > 0
    torch.testing.assert_close(job.teacher.float().state_dict(), job.layers.state_dict(), rtol=0, atol=0)
    assert not torch.equal(*(layer.linear1.weight for layer in job.clones.layers))


def test_two_constants_for_one_parameter_are_refused(monkeypatch):
    monkeypatch.setattr(nn.init, "normal_", lambda parameter, **options: parameter.data.fill_(3))
    with pytest.raises(UserError, match=r"__init__ sets layers.0.1.weight to 0, and init_weights\(\) to 3"):
        fill_whole(make_job(Distilled, None))


class Adapted(Job):
    def __init__(self, params):
        super().__init__(params)
        self.base, self.adapter = nn.Linear(1100, 1100).requires_grad_(False), nn.Linear(1100, 1)
        self.base.bias += int(os.environ.get("BASE_SHIFT", 0))

    def train_data(self):
        return TensorDataset(torch.eye(1100)[:12])

    def forward(self, batch):
        return Output({"fit": (self.adapter(self.base(batch[0])) - 1).square().mean()})


def test_a_frozen_base_is_written_once_and_a_resume_notices_another(tmp_path, run, monkeypatch):
    settings = {"job": named(Adapted), "checkpoint.every_steps": 1, "optimizers.default.lr": 0.01}
    straight = train(tmp_path / "straight", Adapted, settings)
    trainer = launcher.Trainer(
        make_run(run, settings | {"callbacks": [{"name": f"{EXTRAS}:StopAt", "steps": [4]}]}, LINE)
    )
    with pytest.raises(SystemExit):
        trainer()
    [base] = Run(run).checkpoint_parts.iterdir()
    assert Run(run).checkpoint(4).stat().st_size < 0.01 * base.stat().st_size
    assert torch.equal(launcher.load_job(run).base.weight, last_checkpoint(straight)["model"]["base.weight"])
    monkeypatch.setenv("BASE_SHIFT", "1")
    trainer()
    assert "frozen base that the job builds has changed" in notes(run) and "base" not in last_checkpoint(run)
    torch.testing.assert_close(last_checkpoint(run)["model"], last_checkpoint(straight)["model"], rtol=0, atol=0)
