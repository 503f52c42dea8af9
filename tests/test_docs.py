"""The docs and the shipped configs must match the code."""

import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import typer
from typer.testing import CliRunner

import launcher
from jobs.occupancy_flow.cli import app as occupancy_app
from launcher.actions.drafts import draft
from launcher.cli import app
from launcher.config.files import SHIPPED, load_config
from launcher.config.layers import Flags, resolve
from launcher.config.overrides import parse_overrides
from launcher.config.preflight import PreflightRequest
from launcher.config.schema import Config
from launcher.config.tree import Tree
from launcher.config.validation import _model_in, validate
from launcher.job.importing import import_class
from launcher.job.preflight import answer
from tests.support.manual import section

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NAMES = sorted(str(path.relative_to(SHIPPED).with_suffix("")) for path in SHIPPED.rglob("*.yaml"))
COMMANDS = typer.main.get_command(app).commands

# Commands that name these need data, a pretrained model or a long run. Only their flags and keys are checked.
OUT_OF_REACH = re.compile(r"womd/|data/train|corpus/|nerf_synthetic/|distilgpt2|--pretrained|--from-step|^verify ")


class Example(NamedTuple):
    page: str
    words: list[str]  # after `launcher`
    sample: list[str]  # of its output

    def __str__(self):
        return f"{self.page}: launcher {shlex.join(self.words)}"


def blocks_in(page, *languages):
    blocks = re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in blocks if language in languages]


def examples_in(page):
    for block in blocks_in(page, "", "sh", "console"):
        sample = []
        for line in block.replace("\\\n", "").splitlines():
            if match := re.fullmatch(r" *(\$ )?(?:python -m )?launcher (.*)", line):
                sample = []
                yield Example(page.name, shlex.split(match[2], comments=True), sample if match[1] else [])
            else:
                sample.append(line)


EXAMPLES = [example for page in PAGES for example in examples_in(page)]
IN_PROSE = [
    Example(page.name, shlex.split(text.replace(" N", " 1")), [])
    for page in PAGES
    for text in re.findall(r"`launcher (\w+ [^`]+)`", page.read_text())
]
RUNNABLE = [example for example in EXAMPLES if not OUT_OF_REACH.search(shlex.join(example.words))]


def keys_of(model, prefix=""):
    for name, field in model.model_fields.items():
        inner = _model_in(field.annotation)
        if inner is None or name in ("callbacks", "loggers", "optimizers" if prefix else ""):
            yield prefix + name
        else:
            yield from keys_of(inner, f"{prefix}{name}.{'GROUP.' * (name == 'optimizers')}")


def test_the_config_page_has_every_key_and_no_other():
    rows = [
        line.split("|")[1] for line in (ROOT / "docs" / "config.md").read_text().splitlines() if line.startswith("| `")
    ]
    assert set(re.findall(r"`([\w.]+)`", " ".join(rows))) == set(keys_of(Config))


def test_the_occupancy_jobs_params_are_documented():
    text = section("occupancy-flow.md", "The job")
    keys = keys_of(import_class("jobs.occupancy_flow:OccupancyFlow", launcher.Job).Params)
    assert not [key for key in keys if not re.search(rf"`([\w.]+\.)?{key.rpartition('.')[2]}`", text)]


def test_every_command_flag_and_public_name_is_documented():
    text = (ROOT / "docs" / "commands.md").read_text()
    flags = {
        flag
        for command in COMMANDS.values()
        for option in command.params
        for flag in option.opts
        if flag.startswith("--")
    }
    assert not [word for word in (*COMMANDS, *flags, *launcher.__all__) if not re.search(rf"[`\[]{word}\b", text)]
    assert all(getattr(launcher, name) for name in launcher.__all__)


@pytest.mark.parametrize("name", NAMES)
def test_shipped_configs_are_valid(name):
    tree = load_config("digits").merged(load_config(name)) if name.startswith("clusters/") else load_config(name)
    config = resolve(tree, Path("runs"))
    if name == "occupancy_flow/rollout":  # it has no data of its own
        assert validate(import_class(config.job, launcher.Job).Params, tree, ("params",)).model.name == "rollout"
    elif name == "occupancy_flow/strajnet":  # nor has this
        assert validate(import_class(config.job, launcher.Job).Params, tree, ("params",))
        schedule = config.optimizers["default"].schedule
        assert (config.train.batch_size, config.train.epochs, config.optimizers["default"].lr) == (64, 10, 1e-4)
        assert (schedule.name, schedule.arguments) == ("one_cycle", {"pct_start": 0.15})
    else:
        assert answer(PreflightRequest(tree, config)).params


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^):]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], link


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert linked == {page.name for page in PAGES[1:]}


@pytest.mark.parametrize("example", EXAMPLES + IN_PROSE, ids=str)
def test_commands_have_real_flags_and_keys(example):
    name, *words = example.words
    given = COMMANDS[name].make_context(name, words).params
    settings = [word for word in given.get("words") or given.get("overrides") or () if "=" in word]
    is_for_a_script = any(word.startswith("command.") for word in settings)
    base = Tree({"command": {"words": ["true"], "folder": "/"}}) if is_for_a_script else load_config("digits")
    assert draft(base, parse_overrides(settings), Flags()).config


def test_occupancy_commands_have_real_flags():
    commands = typer.main.get_command(occupancy_app).commands
    text = "".join(block for page in PAGES for block in blocks_in(page, "sh")).replace("\\\n", "")
    lines = [shlex.split(line) for line in re.findall(r"^ *occupancy-flow (.*)", text, re.MULTILINE)]
    assert {commands[name].make_context(name, words).info_name for name, *words in lines} == set(commands)


def test_the_architecture_page_names_real_files():
    files = [str(path) for path in (ROOT / "launcher").rglob("*.py")]
    named = set(re.findall(r"[\w/]+\.py\b", (ROOT / "docs" / "architecture.md").read_text()))
    assert not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]


@pytest.mark.parametrize(
    "text", [text for page in PAGES for text in blocks_in(page, "yaml")], ids=lambda text: text[:12]
)
def test_configs_have_real_keys(text, tmp_path):
    (tmp_path / "my.yaml").write_text(text)
    assert resolve(load_config("digits").merged(load_config(tmp_path / "my.yaml")), tmp_path)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A reader's folder, with the files that the docs name. Its train.py lacks its data."""
    docs = ROOT / "docs"
    [tutorial] = blocks_in(docs / "jobs.md", "yaml")
    files = {
        "my.yaml": tutorial,
        "my_job.py": (ROOT / "jobs" / "digits.py").read_text(),
        "mine.py": blocks_in(docs / "occupancy-flow.md", "python")[0],
        "train.py": 'print("loading")\nopen("data/train.csv")\n',
        "plot.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


def call(name, *words):
    """Returns the exit code and the output."""
    result = CliRunner().invoke(app, [name, *words], catch_exceptions=False)
    return result.exit_code, result.output


def first_words(lines):
    return {re.sub(r"[\d.]+", "0", line.split()[0]) for line in lines if line.strip(" .")}


def follow(example):
    """Runs it, but what would start a run only as far as its plan."""
    name, *words = example.words
    starts_a_run = name in ("run", "submit", "resume", "rerun", "eval")
    code, output = call(name, *["--dry-run"] * starts_a_run, *words)
    assert code == 0, f"{example}\n{output}"
    return output


def assert_like_its_sample(example, output):
    """Numbers, names and paths differ from run to run, so it goes by the word with which each line starts."""
    assert first_words(example.sample) <= first_words(output.splitlines()), f"{example}\n{output}"


@pytest.mark.parametrize("example", [each for each in RUNNABLE if each.words[0] == "run"], ids=str)
def test_commands_for_scripts_make_their_plan(example, project):
    if "--after" in example.words:
        assert call("run", "--local", "--run-dir", "runs/base", "--", "true")[0] == 0
    output = follow(example)
    assert "Dry run: nothing was started." in output
    assert_like_its_sample(example, output)


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.slurm
def test_a_reader_can_follow_all_other_commands(project, cluster, cli):
    """The runs that other commands look at are made first, by the commands that the docs give for them."""
    left = [each for each in RUNNABLE if each.words[0] != "run"]

    def take(run_dir):
        [example] = [each for each in left if run_dir in each.words]
        left.remove(example)
        return example

    tutorial, sweep, base = take("runs/first"), take("runs/rates"), take("runs/base")
    assert_like_its_sample(tutorial, cli(*tutorial.words).stdout)
    cli(*sweep.words, "train.steps=3", "checkpoint.every_steps=1", "--follow")
    cli(*base.words, "slurm.sbatch.hold=true")
    assert call("run", "--run-dir", "runs/broken", "--follow", "--", "python", "train.py")[0] == 1

    printed = {}  # a sample may show a row that only an interrupted or a queued run has
    for example in sorted(left, key=lambda each: (each.words[0] == "resume", each.words[0] == "cancel")):
        printed[example.words[0]] = printed.get(example.words[0], "") + follow(example)
    for example in left:
        assert_like_its_sample(example, printed[example.words[0]])
