"""The docs and the shipped configs must match the code."""

import re
from pathlib import Path

import pytest
import typer

import launcher
from launcher.cli import app
from launcher.config.files import SHIPPED, load_config
from launcher.config.layers import resolve
from launcher.config.preflight import PreflightRequest
from launcher.config.schema import Config
from launcher.config.validation import _model_in, validate
from launcher.training.importing import import_class
from launcher.training.preflight import answer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NAMES = sorted(str(path.relative_to(SHIPPED).with_suffix("")) for path in SHIPPED.rglob("*.yaml"))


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
    assert set(re.findall(r"`([\w.]+)`", " ".join(rows))) - {"ema", "early_stopping"} == set(keys_of(Config))


@pytest.mark.parametrize(
    ("job", "page"),
    [
        ("jobs.occupancy_flow:OccupancyFlow", "occupancy-job.md"),
        ("jobs.radiance_field:RadianceField", "radiance-field.md"),
        ("jobs.language_model:LanguageModel", "language-model.md"),
    ],
)
def test_the_jobs_params_are_documented(job, page):
    text = (ROOT / "docs" / page).read_text()
    keys = keys_of(import_class(job, launcher.Job).Params)
    assert not [key for key in keys if not re.search(rf"`([\w.]+\.)?{key.rpartition('.')[2]}`", text)]


def test_every_command_flag_and_public_name_is_documented():
    text = (ROOT / "docs" / "commands.md").read_text()
    commands = typer.main.get_command(app).commands
    flags = {
        flag
        for command in commands.values()
        for option in command.params
        for flag in option.opts
        if flag.startswith("--")
    }
    assert not [word for word in (*commands, *flags, *launcher.__all__) if not re.search(rf"[`\[]{word}\b", text)]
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^):]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], link
