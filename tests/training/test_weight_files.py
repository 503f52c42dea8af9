"""Weights from elsewhere, and to elsewhere."""

import argparse
import collections
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrizations
from torch.optim.swa_utils import AveragedModel

import launcher
from launcher import UserError
from launcher.cli.results import export
from launcher.core.checkpoints import final_weights
from launcher.job.preflight import _group_names
from launcher.job.weights.export import export_pretrained, export_weights
from launcher.job.weights.init_from import initialise
from launcher.runs.directory import Run
from tests.support.attempts import attempt, new_run
from tests.support.runs import TOY, last_checkpoint, train_here


def network(classes=2):
    encoder = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    return nn.ModuleDict({"encoder": encoder, "head": nn.Linear(4, classes)})


def holding(**parts):
    return nn.ModuleDict(parts)


def renamed(weights, old, new):
    return {key.replace(old, new, 1) if old else new + key: value for key, value in weights.items()}


class AttributeDict(dict):
    pass


class Trap:
    def __reduce__(self):
        return shutil.copyfile, (__file__, "sprung")


FILES = {
    "plain.pt": lambda weights: weights,
    "ddp.pth": lambda weights: {"epoch": 1, "model_state_dict": renamed(weights, "", "module._orig_mod.")},
    "deep.pt": lambda weights: renamed(weights, "encoder.", "encoder._checkpoint_wrapped_module._orig_mod."),
    "lightning.ckpt": lambda weights: {
        "state_dict": renamed(weights, "", "model.backbone.") | {"loss.weight": torch.ones(7)},
        "hyper_parameters": AttributeDict(root=Path("data")),
    },
    "args.pt": lambda weights: {
        "model": weights,
        "args": argparse.Namespace(lr=1),
        "best": np.float64(1),
        "rng": np.random.get_state(),
        "seen": collections.defaultdict(list, a=[1]),
        "trap": Trap(),
    },
    "own key.pt": lambda weights: {"generator": weights, "iteration": 5},
    "weights.safetensors": lambda weights: weights,
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_have_them_load_and_run_no_code(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    source, job = network(), holding(net=network())
    (save_file if name.endswith("tensors") else torch.save)(FILES[name](source.state_dict()), tmp_path / name)
    assert "Missing keys: none" in initialise(job, tmp_path / name)
    torch.testing.assert_close(job.net.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert not (tmp_path / "sprung").exists()


def test_a_real_lightning_checkpoint_loads(tmp_path):
    import lightning

    class Lit(lightning.LightningModule):
        def __init__(self, root):
            super().__init__()
            self.save_hyperparameters()
            self.model = network()

    trainer, source, job = lightning.Trainer(logger=False, accelerator="cpu"), Lit(tmp_path), holding(net=network())
    trainer.strategy.connect(source)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    initialise(job, tmp_path / "last.ckpt")
    torch.testing.assert_close(job.net.state_dict(), source.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("weights", "job", "message", "skip"),
    [
        (network(9).state_dict(), network(), r"head.weight is \[9, 4\].*init_skip", "head"),
        (renamed(network().state_dict(), "head", "fc"), network(), r"head.weight.*stay random.*fc.weight", "head.*"),
        (network().state_dict(), holding(student=network(), teacher=network()), "in two ways", "teacher"),
    ],
)
def test_weights_that_were_meant_to_load_are_an_error_until_the_part_is_skipped(tmp_path, weights, job, message, skip):
    torch.save(weights, path := tmp_path / "weights.pt")
    with pytest.raises(UserError, match=message):
        initialise(job, path)
    with pytest.raises(UserError, match="'hed' matches none"):
        initialise(job, path, ["hed"])
    initialise(job, path, [skip])
    assert torch.equal(next(job.parameters()), weights["encoder.0.weight"])


def test_a_whole_pickled_model_or_a_torn_file_is_named(tmp_path):
    torch.save(network(), tmp_path / "model.pt")
    with pytest.raises(UserError, match=r"model.pt holds no state dict.*Save model.state_dict"):
        initialise(network(), tmp_path / "model.pt")
    save_file(network().state_dict(), path := tmp_path / "model.safetensors")
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(UserError, match=r"model.safetensors is cut short"):
        initialise(network(), tmp_path)


@pytest.mark.slow
def test_weights_that_do_not_fit_are_refused_before_the_queue(tmp_path, run):
    torch.save({"head.weight": torch.zeros(9)}, tmp_path / "weights.pt")
    with pytest.raises(UserError, match=r"head.weight is \[9\]"):
        launcher.create(TOY, {"train.init_from": tmp_path / "weights.pt"}, run_dir=run)
    assert not run.exists()


class Pretrained(launcher.Job):
    def __init__(self, params):
        super().__init__(params)
        self.net = nn.Linear(1, 1, bias=False)
        self.net.load_state_dict({"weight": torch.ones(1, 1, device="cpu")})

    def parameter_groups(self):
        return {"default": self.parameters()}


def test_pretrained_weights_give_no_warnings_before_the_queue(recwarn):
    assert _group_names(Pretrained, Pretrained.Params()) == ["default"] and not recwarn.list


def test_export_writes_real_safetensors_of_the_job_or_one_module(run, tmp_path):
    job = launcher.load_job(train_here(run))
    for module, expected in ((None, job), ("body", job.body), ("body.0", job.body[0])):
        export_weights(run, tmp_path / "out.safetensors", module)
        torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), expected.state_dict(), rtol=0, atol=0)
    with pytest.raises(UserError, match=r"no weights under 'bod'. Did you mean 'body'"):
        export_weights(run, tmp_path / "out.safetensors", "bod")


def save_a_session(run, **objects):
    attempt(new_run(run), lambda: list(launcher.Session(**objects).steps(1)))


def assert_exports(run, module, expected):
    export_weights(run, out := run.with_name("out.safetensors"), module)
    torch.testing.assert_close(load_file(out), expected.state_dict(), rtol=0, atol=0)


def test_a_session_with_several_models_exports_all_or_any_of_them(run):
    models, own = holding(generator=network(), critic=network(), ema=AveragedModel(network())), network()
    save_a_session(run, **models, average={"decay": 0.9, "shadow": own.state_dict()}, stats={"best": 1})
    assert_exports(run, None, models)
    assert_exports(run, "critic", models.critic)
    assert_exports(run, "ema.module", models.ema.module)
    assert_exports(run, "average", own)
    with pytest.raises(UserError, match=r"no weights under 'critc'. Did you mean 'critic'"):
        export_weights(run, run.with_name("out.pt"), "critc")
    with pytest.raises(UserError, match=r"stats holds no state dict. Choose from: critic, ema, generator"):
        export_weights(run, run.with_name("out.pt"), "stats")
    with pytest.raises(UserError, match=r"no Hugging Face config. Drop --pretrained"):
        export_pretrained(run, run.with_name("folder"), None)


def test_export_replaces_weights_and_nothing_else(run, tmp_path):
    save_a_session(run, model=network())
    (tmp_path / "out.pt").touch()
    assert [export_weights(run, tmp_path / "out.pt") for _ in range(2)] == [1, 1]
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    for own in (tmp_path / "config.json", Path(shutil.make_archive(str(tmp_path / "logs"), "zip", run))):
        before = own.read_bytes()
        with pytest.raises(UserError, match="is no file of weights"):
            export_weights(run, own)
        assert own.read_bytes() == before
    with pytest.raises(UserError, match=r"its config\.json could be replaced"):
        export_pretrained(run, tmp_path, None)


def test_export_names_no_step_for_what_a_script_ended_with(run, capsys):
    save_a_session(run, model=network())
    shutil.copyfile(Run(run).checkpoint(1), final_weights(Run(run)))
    export(str(run), run.with_name("out.pt"))
    assert "Wrote the weights that the script ended with" in capsys.readouterr().out


def test_a_sessions_model_is_the_default_and_its_average_is_named(run, caplog):
    save_a_session(run, model=(model := network()), ema=(ema := network()), criterion=nn.MSELoss())
    assert_exports(run, None, model)
    assert "It also holds ema: see" in caplog.text
    for module, expected in (("ema", ema), ("ema.head", ema.head), ("head", model.head), ("model.head", model.head)):
        assert_exports(run, module, expected)


def test_a_model_that_is_no_module_is_still_the_default(run):
    inner = network()
    wrapper = SimpleNamespace(state_dict=inner.state_dict, load_state_dict=inner.load_state_dict)
    save_a_session(run, model=wrapper, criterion=nn.CrossEntropyLoss(torch.ones(2)))
    assert_exports(run, None, inner)


def test_a_tensor_beside_a_sessions_only_model_is_not_taken_for_weights(run):
    save_a_session(run, policy=(policy := network()), frames=torch.zeros(()))
    assert_exports(run, None, policy)


def test_a_script_with_no_session_is_pointed_to_its_own_files(run):
    with pytest.raises(UserError, match="take the file that the script itself has saved"):
        export_weights(new_run(run), run.with_name("out.pt"))


def test_a_checkpoint_outside_a_run_imports_no_code_from_beside_it(run, tmp_path):
    (home := tmp_path / "home" / "ckpts").mkdir(parents=True)
    (home.parent / "code").mkdir()
    (home.parent / "code" / "toy.py").write_text("raise ImportError('not the job')")
    torch.save(last_checkpoint(train_here(run)), home / "m.pt")
    assert launcher.load_job(home / "m.pt").progress.step == 12 and str(home.parent / "code") not in sys.path


def test_names_that_match_are_never_traded_for_another_parts(tmp_path):
    def blocks(count):
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))

    source, job = holding(encoder=blocks(2), decoder=blocks(3)), holding(encoder=blocks(3))
    torch.save(source.state_dict(), tmp_path / "weights.pt")
    with pytest.raises(UserError, match=r"encoder.2.weight, encoder.2.bias would stay random"):
        initialise(job, tmp_path / "weights.pt")
    initialise(job, tmp_path / "weights.pt", ["encoder.2"])
    assert torch.equal(job.encoder[0].weight, source.encoder[0].weight)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_file_of_the_old_weight_norm_loads_into_the_new(tmp_path):
    source, job = (holding(net=norm(nn.Linear(2, 3))) for norm in (nn.utils.weight_norm, parametrizations.weight_norm))
    torch.save(source.state_dict(), tmp_path / "weights.pt")
    initialise(job, tmp_path / "weights.pt")
    torch.testing.assert_close(job.net.weight, source.net.weight)
