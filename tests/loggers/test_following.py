"""What a logger is given, by a follower in this process."""

import json
import math
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import pytest
import torch

from launcher import UserError
from launcher.actions.drafts import draft
from launcher.actions.loggers import check_loggers
from launcher.config.files import load_config
from launcher.config.layers import Flags
from launcher.config.overrides import parse_overrides
from launcher.config.schema import Config
from launcher.config.secrets import secrets_in
from launcher.config.validation import parse
from launcher.core.metrics import MetricsWriter
from launcher.loggers.follower import Follower, Superseded
from launcher.loggers.mlflow import Mlflow
from launcher.loggers.wandb import Wandb
from launcher.runs.deliveries import logger_errors
from launcher.runs.directory import Run
from tests.support.attempts import new_run
from tests.support.loggers import Diary, calls, files_with
from tests.support.runs import LINE, config_of, metrics
from tests.support.wandb_server import wandb_server


def follower(run, build):
    (folder := Run(run).loggers / "own").mkdir(parents=True, exist_ok=True)
    return Follower(Run(run), folder, build)


def catch_up(following, state="stopped"):
    (ending := SimpleQueue()).put(state)
    return following.follow(ending)


def test_each_value_comes_once_and_in_order(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKER_TOKEN", "0123456789")
    diary, writer = tmp_path / "diary", MetricsWriter(Run(new_run(run)), 1, 0)
    writer.write({1: {"loss": 1.0}, 2: {"loss": math.nan}})
    writer.write_picture(1, "val/a b", torch.zeros(2, 4, 3))
    first = follower(run, lambda: Diary(diary))
    assert catch_up(first)

    writer = MetricsWriter(Run(run), 2, first_step=2)  # step 2 was lost, and is done again
    writer.write({2: {"loss": 5.0, "val": 2.0}, 3: {"loss": 3.0}})
    second = follower(run, lambda: Diary(diary))
    with pytest.raises(Superseded):
        catch_up(first)
    diary.with_suffix(".down").touch()
    assert not catch_up(second)
    assert logger_errors(Run(run)) == {"own": "ConnectionError: https://me:[hidden]@tracker.invalid refused [hidden]"}
    diary.with_suffix(".down").unlink()
    assert catch_up(second, "completed") and not logger_errors(Run(run))

    assert str(calls(diary, "scalars")) == str(
        [[1, {"loss": 1.0}], [2, {"loss": math.nan}], [2, {"val": 2.0}], [3, {"loss": 3.0}]]
    )
    assert calls(diary, "picture") == [[1, "val/a b", [2, 4, 3]]]
    assert {identity for identity, _ in calls(diary, "start")} == {Run(run).identity()}
    assert calls(diary, "close") == [["stopped"], ["completed"]]


@pytest.mark.parametrize(("saved_step", "runs"), [(1, 2), (2, 1)])
def test_steps_that_are_done_again_under_other_settings_get_a_new_run(run, tmp_path, saved_step, runs):
    diary = tmp_path / "diary"
    MetricsWriter(Run(new_run(run)), 1, 0).write({1: {"loss": 1.0}, 2: {"loss": 2.0}})
    assert catch_up(follower(run, lambda: Diary(diary)))
    Run(run).checkpoints.mkdir(exist_ok=True)
    Run(run).checkpoint(saved_step).touch()
    config = Run(run).first_config
    config.write_text(config.read_text().replace('"script"', '"other"'))
    for attempt in (2, 3):
        following = follower(run, lambda: Diary(diary))
        MetricsWriter(Run(run), attempt, saved_step + 1).write({saved_step + 1: {"loss": 5.0}})
        assert catch_up(following)
    assert len({identity for identity, _ in calls(diary, "start")}) == runs
    assert [values["loss"] for _, values in calls(diary, "scalars")] == ([1, 2, 1, 5] if runs == 2 else [1, 2, 5])


def test_values_that_raise_are_given_again(run, tmp_path):
    class Flaky(Diary):
        def scalars(self, step, values):
            if step in failures:
                raise TimeoutError(failures.pop())
            super().scalars(step, values)

    failures = [2]
    MetricsWriter(Run(new_run(run)), 1, 0).write({step: {"loss": 1.0} for step in (1, 2, 3)})
    following = follower(run, lambda: Flaky(tmp_path / "diary"))
    assert not catch_up(following) and catch_up(following)
    assert [step for step, _ in calls(tmp_path / "diary", "scalars")] == [1, 2, 3]


@pytest.fixture
def mlflow_store(tmp_path, monkeypatch):
    """A folder, and a function that gives the steps and values of each metric of its one run."""
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    from mlflow import MlflowClient

    def history():
        client = MlflowClient(store)
        [theirs] = client.search_runs([each.experiment_id for each in client.search_experiments()])
        points = {name: client.get_metric_history(theirs.info.run_id, name) for name in theirs.data.metrics}
        return {name: [(each.step, each.value) for each in points[name]] for name in points}

    store = str(tmp_path / "store")
    return store, history


@pytest.mark.slow
def test_mlflow_has_one_run_and_says_itself_what_it_lacks(run, tmp_path, mlflow_store):
    from mlflow import MlflowClient

    (store, history), writer = mlflow_store, MetricsWriter(Run(new_run(run)), 1, 0)
    writer.write({1: {"acc@1": 1.0, "../loss": math.inf}, 2: {"acc@1": 2.0}})
    writer.write_picture(2, "val/picture", torch.zeros(2, 4, 3))
    assert catch_up(follower(run, lambda: Mlflow(store, "ours")))
    writer.write({3: {"acc@1": 3.0}})
    (Run(run).loggers / "own" / "delivery.json").unlink()
    (run / "previews" / "val-picture.png").unlink()
    config = Run(run).first_config
    config.write_text(config.read_text().replace('"script"', '"other"'))
    assert catch_up(follower(run, lambda: Mlflow(store, "ours")), "failed")

    client = MlflowClient(store)
    [theirs] = client.search_runs([client.get_experiment_by_name("ours").experiment_id])
    assert history()["acc_1"] == [(1, 1), (2, 2), (3, 3)]
    assert (theirs.info.status, theirs.info.run_name) == ("FAILED", "run")
    assert (theirs.data.params["command.words"], theirs.data.tags["now.command.words"]) == ("['script']", "['other']")
    assert list((tmp_path / "store").rglob("*picture*.png"))


@pytest.mark.slow
def test_mlflow_gets_the_rest_of_a_step_that_it_holds_in_part(run, mlflow_store, monkeypatch):
    store, history = mlflow_store
    writer = MetricsWriter(Run(new_run(run)), 1, 0)
    writer.write({1: {"loss": 1.0}, 2: {"loss": 2.0}})
    following = follower(run, lambda: Mlflow(store))
    assert catch_up(following)
    writer.write({2: {"val": 5.0}})
    with monkeypatch.context() as outage:
        outage.setattr("mlflow.MlflowClient.log_batch", lambda *_, **__: 1 / 0)
        assert not catch_up(following)
    assert catch_up(following)
    assert history() == {"step": [(1, 1), (2, 2)], "loss": [(1, 1), (2, 2)], "val": [(2, 5)]}


@pytest.mark.slow
def test_mlflow_takes_names_and_settings_beyond_its_limits(run, mlflow_store):
    store, history = mlflow_store
    writer = MetricsWriter(Run(new_run(run, command={"words": ["x" * 7000], "folder": "/"})), 1, 0)
    writer.write_picture(1, "val/größe:1", torch.zeros(2, 4, 3))
    for step in (1, 2):
        writer.write({step: {"loss": 1.0, "loss/box": 2.0, "acc/top": 3.0, "acc": 4.0, "..a": 5.0}})
        assert catch_up(follower(run, lambda: Mlflow(store)))
    values = {"loss": 1, "loss_/box": 2, "acc/top": 3, "acc_": 4, "_.a": 5}
    assert history() == {"step": [(1, 1), (2, 2)]} | {name: [(1, each), (2, each)] for name, each in values.items()}
    assert list(Path(store).rglob("*gr__e_1*.png")) and not list(Path(store).rglob("now.*"))


@pytest.mark.slow
def test_wandb_has_one_run_and_says_itself_what_it_lacks(run, monkeypatch):
    import wandb

    key, writer = "0123456789abcdef" * 2 + "01234567", MetricsWriter(Run(new_run(run)), 1, 0)
    with wandb_server() as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", key)
        try:
            writer.write({1: {"loss": 1.0}, 2: {"loss": 2.0}})
            assert catch_up(follower(run, lambda: Wandb(mode="online")))
            writer.write({3: {"loss": 3.0}, 7: {"loss": 7.0}})
            (Run(run).loggers / "own" / "delivery.json").unlink()
            assert catch_up(follower(run, lambda: Wandb(mode="online")), "completed")
        finally:
            wandb.teardown()
    assert [(row["_step"], row["loss"]) for row in map(json.loads, server.rows)] == [(1, 1), (2, 2), (3, 3), (7, 7)]
    assert server.ids - {None} == {Run(run).identity()} and not files_with(key, run)
    assert server.states == [("preempting", True), ("exitcode", 1), ("exitcode", 0)]


def test_tensorboards_errors_end_no_run(run):
    (new_run(run) / "tensorboard").write_text("not a folder")
    writer = MetricsWriter(Run(run), 1, 0)
    writer.write({1: {"loss": 1.0}})
    writer.close()
    assert metrics(run) == [{"step": 1, "loss": 1.0}]


@pytest.mark.parametrize(
    ("word", "is_secret"),
    [
        ("loggers=[{name: own.py:Own, api_key: abcdefgh12}]", True),
        ("loggers=[{name: mlflow, tracking_uri: 'https://me:pass@host'}]", True),
        ("slurm.env.WANDB_API_KEY=abcdefgh12", True),
        ("slurm.setup=[export MLFLOW_TRACKING_TOKEN=abcdefgh12]", True),
        ("slurm.setup=[wandb login --relogin abcdefgh12]", True),
        ("notify.command=curl https://host/from-the-shell", True),
        ("slurm.setup=['export WANDB_API_KEY=$(cat ~/key)']", False),
        ("notify.command=curl https://me:$PASSWORD@host/$HOOK_TOKEN", False),
        ("slurm.env.TOKENIZERS_PARALLELISM=false", False),
    ],
)
def test_secrets_in_settings_are_found(monkeypatch, word, is_secret):
    monkeypatch.setenv("HOOK_TOKEN", "from-the-shell")
    assert bool(secrets_in(config_of([word]).model_dump(mode="json"))) == is_secret


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("loggers=wanbd", "loggers.0: name: 'wanbd' is unknown. Did you mean"),
        ("loggers=[{name: wandb, projet: a}]", "projet: unknown key for Wandb. Did you mean"),
        ("loggers=[{name: wandb, project: team/flow}]", "project has up to 128 characters, and none of"),
        ("loggers=[mlflow]", "Set tracking_uri"),
        ("loggers=[{name: wandb, token: abcdefgh12}]", "loggers.0.token: this seems to hold a key"),
    ],
)
def test_a_bad_logger_is_refused_before_the_queue(word, message):
    with pytest.raises(UserError, match=message):
        check_loggers([draft(load_config(LINE), parse_overrides([word]), Flags(local=True))])


@pytest.mark.slow
@pytest.mark.parametrize("value", ["", "a b.c", "a:b", "a%", *("x" * length for length in (64, 65, 128, 129))])
def test_projects_and_tags_are_refused_just_where_wandb_would_refuse_them_after_the_queue(value):
    import wandb

    def takes(build, **arguments):
        with suppress(UserError, ValueError, wandb.errors.UsageError):
            return bool(build(**arguments))
        return False

    assert takes(Wandb, project=value) == takes(wandb.Settings, project=value)
    assert takes(Wandb, tags=[value]) == takes(wandb.Settings, run_tags=[value])


@pytest.mark.parametrize(
    ("words", "is_secret"),
    [
        ("--hf_token hf_abcdefgh12", True),
        ("--api-key sk-abcdefgh12", True),
        ("--api-key=abcdefgh12", True),
        ("--pad_token=endoftext --eos-token endoftext", False),
        ("--use_auth_token --output_dir", False),
    ],
)
def test_secrets_among_a_commands_words_are_found(words, is_secret):
    config = parse(Config, {"command": {"words": ["train", *words.split()], "folder": "/"}})
    assert bool(secrets_in(config.model_dump(mode="json"))) == is_secret


def test_a_store_is_relative_to_where_it_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for uri, meant in [("a", f"{tmp_path}/a"), ("sqlite:///a.db", f"sqlite:///{tmp_path}/a.db"), ("http://a:1", None)]:
        [entry] = config_of({"loggers": [{"name": "mlflow", "tracking_uri": uri}]}).loggers
        assert entry.arguments["tracking_uri"] == (meant or uri)
