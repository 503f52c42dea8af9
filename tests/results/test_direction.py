"""One rule says whether a result is best when lowest or when highest."""

import json
import sys
from pathlib import Path

import pytest

from launcher import UserError
from launcher.actions.drafts import draft, draft_from_stored
from launcher.config.files import load_config
from launcher.config.layers import Flags
from launcher.config.overrides import parse_overrides
from launcher.config.schema import Config
from launcher.config.validation import parse
from tests.support.results import scripted

NAMES = {
    "min": "val_loss val/unseen/loss Loss/val eval_loss val_loss_epoch val_loss/dataloader_idx_1 dice_loss reward_loss"
    " val/top1_error word_error_rate eval_wer fid_score val/accuracy/loss MeanSquaredError val/a/flow_epe valLoss",
    "max": "val_accuracy val/loss/accuracy acc@1 acc_top5 top-1 mAP@0.5 val/mIoU val_f1_macro MulticlassF1Score rougeL"
    " val/terrain_iou val/psnr/fine val_spearman episode_return val_score BinaryAUROC speed/samples_per_second",
    None: "fit heatmap glossary neg_loss neg_mean_squared_error -loss 1-acc val/one_minus_acc accuracy_drop loss_scale"
    " loss_improvement error_free_share anomaly_score reward_std reward/std steps_to_accuracy log_likelihood точность",
}
PLATEAU = "torch.optim.lr_scheduler.ReduceLROnPlateau"


def new(*overrides, **file):
    return draft(load_config({"job": "my:Job", **file}), parse_overrides(overrides), Flags(local=True)).config


def resumed(config, *overrides):
    return draft_from_stored(config, Path("config.json"), parse_overrides(overrides), Flags()).config


def watchers(name):
    return {
        "checkpoint": {"best": name},
        "callbacks": [{"name": "early_stopping", "metric": name}],
        "optimizers": {"default": {"schedule": {"name": PLATEAU, "monitor": name}}},
    }


def modes(config):
    classes = config.callbacks[0], config.optimizers["default"].schedule
    return [config.checkpoint.best_mode, *(each.arguments.get("mode", "min") for each in classes)]


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_usual_name_gives_its_direction_to_all_that_watch_it(mode):
    found = {name: modes(new(**watchers(name))) for name in NAMES[mode].split()}
    assert found == dict.fromkeys(found, [mode] * 3)


@pytest.mark.parametrize("name", NAMES[None].split())
def test_any_other_name_is_asked_about(name):
    keys = ["checkpoint.best_mode", "callbacks.0.mode", "optimizers.default.schedule.mode"]
    for (section, settings), key in zip(watchers(name).items(), keys, strict=True):
        with pytest.raises(UserError, match=f"Set {key} to min or max"):
            new(**{section: settings})


def test_what_is_said_once_holds_everywhere_and_overrules_the_name():
    assert modes(new("checkpoint.best_mode=max", **watchers("fit"))) == ["max"] * 3
    assert modes(new("optimizers.default.schedule.mode=min", **watchers("val_acc"))) == ["min"] * 3


def test_a_direction_is_not_inherited_by_another_result(tmp_path):
    file = {"checkpoint": {"best": "fit", "best_mode": "max"}}
    assert new("checkpoint.best=val_loss", **file).checkpoint.best_mode == "min"
    assert new("checkpoint.best=fit", **file).checkpoint.best_mode == "max"
    assert new("checkpoint.best_mode=max", "checkpoint.best=other", **file).checkpoint.best_mode == "max"
    (tmp_path / "parent.yaml").write_text("checkpoint: {best: fit, best_mode: max}")
    assert new(extends=str(tmp_path / "parent.yaml"), checkpoint={"best": "val_loss"}).checkpoint.best_mode == "min"
    assert resumed(new(), "checkpoint.best=val_acc").checkpoint.best_mode == "max"
    assert resumed(new("checkpoint.best=val_acc"), "checkpoint.best=val_loss").checkpoint.best_mode == "min"
    with pytest.raises(UserError, match="best_mode"):
        resumed(new("checkpoint.best=val_loss"), "checkpoint.best=fit")


@pytest.mark.parametrize("name", ["val_acc", "fit"])
def test_a_stored_run_keeps_the_directions_that_it_had(name):
    stored = parse(Config, {"job": "my:Job", "resources": {"local": True}, **watchers(name)})
    assert modes(stored) == ["min"] * 3
    assert resumed(stored) == stored
    assert modes(resumed(stored, "optimizers.default.lr=0.5", f"checkpoint.best={name}")) == ["min"] * 3


@pytest.mark.slow
def test_a_script_keeps_the_weights_of_its_highest_accuracy_and_its_own_results(tmp_path, cli, command):
    (tmp_path / "train.py").write_text(
        "import sys, torch, launcher\n"
        "session = launcher.Session(model=torch.nn.Linear(1, 1))\n"
        "for step in session.steps(5):\n"
        "    session.log(val_accuracy=[0.2, 0.4, 0.8, 0.6, 0.5][step])\n"
        "open(sys.argv[1] + '/results.json', 'w').write('{\"test_acc\": 0.7}')\n"
    )
    cli("run", "--local", "--run-dir=out", "checkpoint.best=val_accuracy", "--", sys.executable, "train.py", "{run}")
    assert (tmp_path / "out/checkpoints/best.pt").resolve(strict=True).name == "step-000000003.pt"
    assert json.loads(command("compare", "out", "--json", "--by=test_acc"))[0]["best"] == 0.7


def test_final_results_are_ranked_in_their_direction(tmp_path, command):
    for value in (0.1, 0.9):
        scripted(tmp_path / f"runs/{value}", [], results={"val_spearman": value, "test": {"wer": value}})
    for name, best in (("val_spearman", 0.9), ("test.wer", 0.1)):
        assert json.loads(command("compare", "runs", "--json", "--by", name))[0]["best"] == best
