"""Config as people type it."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher import UserError
from launcher.actions.drafts import draft
from launcher.actions.resuming import params_as_trained
from launcher.config.changes import refuse_harmful_changes
from launcher.config.files import load_config
from launcher.config.layers import Flags
from launcher.config.overrides import parse_overrides, parse_sweep
from launcher.config.preflight import PreflightReply
from launcher.config.reading import read_override
from launcher.config.scaling import scaled
from launcher.config.section import Section
from launcher.config.validation import validate


@pytest.fixture
def load(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")

    def load(text, *overrides, encoding="utf-8", **flags):
        (tmp_path / "my.yaml").write_bytes(f"job: a:B\n{text}".encode(encoding))
        return draft(load_config(tmp_path / "my.yaml"), parse_overrides(overrides), Flags(**flags)).config

    return load


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("train.steps", "1e5", 100_000),
        ("train.steps", "2.5e3", 2500),
        ("train.steps", "10_000", 10_000),
        ("train.steps", "'12'", 12),
        ("train.clip_grad_norm", "1e-4", 0.0001),
        ("train.compile", "yes", True),
        ("slurm.time", "12:00:00", "12:00:00"),
        ("slurm.time", "2-00:00:00", "2-00:00:00"),
        ("slurm.time", "1-12", "1-12:00:00"),
        ("slurm.time", "30:00", "00:30:00"),
        ("slurm.time", "90m", "01:30:00"),
        ("slurm.time", "90", "01:30:00"),
        ("slurm.time", "1h 30min", "01:30:00"),
        ("slurm.time", "1.5 days", "1-12:00:00"),
        ("slurm.mem", "64G", "64G"),
        ("slurm.mem", "64 GB", "64G"),
        ("slurm.mem", "1.5g", "1536M"),
        ("slurm.mem", "0", "0M"),
        ("slurm.account", "007", "007"),
        ("slurm.account", "1e5", "1e5"),
        ("slurm.partition", "2024-01-01", "2024-01-01"),
        ("slurm.partition", "no", "no"),
        ("slurm.constraint", "a100|h100", "a100|h100"),
    ],
)
def test_values_mean_the_same_in_a_file_and_as_an_override(load, key, typed, meant):
    section, name = key.split(".")
    for config in (load(f"{section}:\n  {name}: {typed}"), load("", f"{key}={typed}")):
        value = getattr(getattr(config, section), name)
        assert value == meant and type(value) is type(meant)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows(load, encoding):
    assert load("slurm:\r\n  account: \u00e9quipe a\r\nlog:\r\n", encoding=encoding).slurm.account == "\u00e9quipe a"


def test_paths_are_relative_to_where_they_were_written(tmp_path, load):
    class Params(Section):
        data: list[Path]
        other: Path
        home: Path
        default: Path = Path("here")

    load("params: {data: [donn\u00e9es/*.rec, ../up/x], other: a, home: ~/x}")
    tree = load_config(tmp_path / "my.yaml").merged(read_override("params.other=my data"))
    params = validate(Params, tree, ("params",))
    assert params.data == [tmp_path / "donn\u00e9es/*.rec", tmp_path.parent / "up/x"]
    assert (params.other, params.home, params.default) == (
        Path.cwd() / "my data",
        Path.home() / "x",
        Path.cwd() / "here",
    )


def test_precedence(tmp_path, load, monkeypatch):
    (tmp_path / "base.yaml").write_text("train: {seed: 1, workers: 1, steps: 1, epochs: 1}\nslurm: {time: 1}")
    (tmp_path / "site.yaml").write_text("train: {steps: 3, epochs: 3}\nslurm: {time: 3}")
    monkeypatch.setenv("LAUNCHER_CLUSTER", str(tmp_path / "site.yaml"))
    text = "extends: base.yaml\ntrain: {workers: 2, steps: 2}"
    config = load(text, "train.epochs=4", "slurm.time=4", time="5")
    train = config.train
    assert (train.batch_size, train.seed, train.workers, train.steps, train.epochs) == (64, 1, 2, 3, 4)
    assert config.slurm.time == "00:05:00"
    assert load(text, local=True).train.steps == 2


def test_a_section_left_empty_changes_nothing(load):
    config = load("extends: digits\ntrain:\n  # epochs: 1\nslurm:\n  env:\ncallbacks:")
    assert (config.train.epochs, config.slurm.env, config.callbacks) == (3, {}, [])


def test_naming_another_schedule_drops_the_old_ones_arguments(load):
    text = "optimizers: {default: {lr: 1, schedule: {name: one_cycle, pct_start: 0.3}}}"
    optimizer = load(text, "optimizers.default.schedule.name=cosine").optimizers["default"]
    assert (optimizer.lr, optimizer.schedule.arguments) == (1, {})


def test_a_schedules_overrides_hold_in_any_order(load):
    words = ("optimizers.default.schedule.warmup_steps=5", "optimizers.default.schedule.name=cosine")
    assert (
        load("optimizers: {default: {schedule: {name: one_cycle}}}", *words).optimizers["default"].schedule.warmup_steps
        == 5
    )


def test_local_keeps_the_configs_own_ranks_and_no_means_no(load):
    assert load("resources: {nodes: 4, gpus: 2}", local=True).resources.ranks == 2
    config = load("slurm: {sbatch: {exclusive: no}}", "resources.local=no")
    assert not config.resources.local and config.slurm.sbatch == {"exclusive": False}


def test_an_unset_shell_variable_does_not_unset_a_key(load):
    with pytest.raises(UserError, match=r"train\.init_from has no value"):
        load("", "train.init_from=")


def test_anchors_and_merge_keys(load):
    config = load("optimizers:\n  a: &same {lr: 0.5, eps: 1e-3}\n  b: {lr: 0.1, <<: *same}")
    assert (config.optimizers["b"].lr, config.optimizers["b"].arguments) == (0.1, {"eps": 0.001})


BOMB = "params:\n  a0: &a0 [x, x]\n" + "".join(f"  a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  batch_sise: 3", "my.yaml:3: train.batch_sise: unknown key. Did you mean 'batch_size'?"),
        ("trian: {}", "my.yaml:2: trian: unknown key. Did you mean 'train'?"),
        ("train:\n  seed: 1\n  seed: 2", "my.yaml:4: train.seed is set twice"),
        ("train:\n  steps: many", "my.yaml:3: train.steps: 'many' does not fit: it should be a valid integer"),
        ("train:\n  steps: 1.5", "my.yaml:3: train.steps: 1.5 does not fit"),
        ("train:\n  seed:", "my.yaml:3: train.seed: this key has no value"),
        ("train: {steps: 0}", "greater than 0"),
        ("train: {precision: half}", "'fp32', 'bf16' or 'fp16'"),
        ("train: 3", "it should be a mapping of keys"),
        ("callbacks:\n  - {decay: 1}", "my.yaml:3: callbacks.0.name: this key is required"),
        ("slurm: {time: soon}", "Write 12:00:00"),
        ("slurm: {mem: lots}", "Write 64G"),
        ('slurm: {account: "a\\n#SBATCH --x"}', "slurm.account: 'a\\n#SBATCH --x' has a line break"),
        ('slurm: {sbatch: {comment: "a\\nb"}}', "slurm.sbatch.comment: 'a\\nb' has a line break"),
        ("slurm: {sbatch: {'a b': 1}}", "'a b' is not an option's long name"),
        ("slurm: {env: {'A;B': x}}", "'A;B' is not a variable's name"),
        ("train:\n\tsteps: 1", "my.yaml:3: not valid YAML"),
        ("train:\n\xa0\xa0steps: 1", "my.yaml:3: this line has a no-break space"),
        ("train:\n  steps:\xa01", "my.yaml:3: this line has a no-break space"),
        ("params: !!python/object:os.system {}", "tag"),
        ("extends: my.yaml", "goes round in a circle"),
        ("extends: digit", "my.yaml:2: extends: There is no config file or name 'digit'. Did you mean 'digits'?"),
        ("params: &self {a: *self}", "expands to over"),
        (BOMB, "expands to over"),
        ("#" * 2**20, "larger than 1 MB"),
    ],
    ids=lambda value: value[:30],
)
def test_errors_name_the_place_and_the_fix(load, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(text)


def test_flags_that_contradict_each_other(load):
    for flags, message in [
        ({"gpus": 2, "procs": 2}, "only one"),
        ({"local": True, "nodes": 2}, "Drop"),
        ({"nodes": 0}, "--nodes"),
    ]:
        with pytest.raises(UserError, match=message):
            load("", **flags)


@given(st.text(alphabet="abj:{}[]&*!-#'\"\n\t 01e.,<|>?%@", max_size=30))
def test_any_text_is_read_or_refused_cleanly(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "fuzz.yaml"
    path.write_text(text)
    try:
        assert draft(load_config(path), parse_overrides([f"job={text}"]), Flags()).config.job is not None
    except UserError as error:
        assert "fuzz.yaml" in str(error) or "command line" in str(error)


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: st.lists(inner, max_size=3),
        max_leaves=5,
    )
)
def test_a_scripts_overrides_arrive_unchanged(value):
    [override] = parse_overrides({"params.x": value})
    assert override.layer.get(("params", "x")) == value


def test_sweeps():
    runs = parse_sweep(["a=1,2", "b=[1, 2],'x,y'"])
    assert [tuple(f"{each.key}={each.text}" for each in run) for run in runs] == [
        (a, b) for a in ("a=1", "a=2") for b in ("b=[1, 2]", "b='x,y'")
    ]
    with pytest.raises(UserError, match="100,000 runs"):
        parse_sweep([f"{key}=0,1,2,3,4,5,6,7,8,9" for key in "abcde"])
    for words in (["a"], ["a=1,,2"], ["a=1,1"], ["a=1", "a=2"]):
        with pytest.raises(UserError, match="--sweep a"):
            parse_sweep(words)


def test_scaling_keeps_the_batch_per_rank_and_the_samples_seen(load):
    text = (
        "train: {batch_size: 16, steps: 1000}\nvalidation: {every_steps: 100}\nscaling: {tuned_for_ranks: 2}\n"
        "optimizers: {default: {lr: 0.1, schedule: {name: multi_step, milestones: [600, 800], warmup_steps: 40}}}"
    )
    config, note = scaled(load(text, gpus=8))
    assert config.train.batch_size == 16 and "not scaled" in note
    config, note = scaled(load(text, "scaling.enabled=true", gpus=8))
    optimizer = config.optimizers["default"]
    assert (config.train.batch_size, config.train.steps, config.validation.every_steps, optimizer.lr) == (
        64,
        250,
        25,
        0.4,
    )
    assert (optimizer.schedule.warmup_steps, optimizer.schedule.arguments) == (10, {"milestones": [150, 200]})
    assert scaled(load(text, "scaling={enabled: true, lr: sqrt}", gpus=8))[0].optimizers["default"].lr == 0.2


@pytest.mark.parametrize(
    "change",
    ["job=c:D", "params.width=2", "train.batch_size=2", "train.seed=1", "train.steps=9", "optimizers.default.name=sgd"],
)
def test_harmful_changes_are_refused_by_name(load, change):
    old = load("train: {steps: 5}\nparams: {width: 1}")
    with pytest.raises(UserError, match=f"^{change.partition('=')[0]} cannot change"):
        refuse_harmful_changes(old, load("train: {steps: 5}\nparams: {width: 1}", change), lambda key: False)


def test_a_jobs_own_schedule_keeps_its_keys_and_the_order_of_its_overrides(load):
    text = "params: {schedule: {name: a, rate: 2}, optimizers: {x: {schedule: {name: a, rate: 3}}}}"
    params = load(text, "params.schedule.name=b", "params.optimizers.x.schedule.name=b").params
    assert params == {"schedule": {"name": "b", "rate": 2}, "optimizers": {"x": {"schedule": {"name": "b", "rate": 3}}}}
    assert load(text, "params.schedule={name: c}", "params.schedule.name=b").params["schedule"]["name"] == "b"


def test_slurm_gets_its_options_and_variables_as_typed(load):
    site = load(
        "slurm: {account: 007, env: {A: 1.10, B: no, C: true}, sbatch: {comment: no, wckey: 0x1F, exclusive: yes}}",
        "slurm.sbatch.nice=010",
        "slurm.srun.distribution=1.0",
    ).slurm
    assert (site.account, site.env) == ("007", {"A": "1.10", "B": "no", "C": "true"})
    assert site.sbatch == {"comment": "no", "wckey": "0x1F", "exclusive": True, "nice": "010"}
    assert site.srun == {"distribution": "1.0"}


def test_a_config_needs_a_job_or_a_command_and_not_both(load):
    with pytest.raises(UserError, match="job: this key is required"):
        draft(load_config({"train": {"steps": 1}}), [], Flags())
    with pytest.raises(UserError, match="a job or a command"):
        load("command: {words: [a], folder: /}")


def test_an_evaluation_takes_the_changeable_params_of_its_checkpoint_but_for_those_that_are_typed():
    saved = {"data": "/old", "weights": {"kl": 1, "fit": 1}, "sizes": [1, 2]}
    now = {"data": "/moved", "weights": {"kl": 2, "fit": 3}, "sizes": [4], "new": 0}
    reply = PreflightReply(now, set(), None, [], 0, changeable_keys={("weights",), ("sizes",), ("new",)})
    found = params_as_trained(saved, reply, [("params", "weights", "fit"), ("validation", "only")])
    assert found == {"data": "/moved", "weights": {"kl": 1, "fit": 3}, "sizes": [1, 2], "new": 0}
