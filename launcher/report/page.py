"""Gives the template its data, and writes the page."""

import hashlib
import json
import os
import time
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2

from launcher.actions.comparing import Comparison, Row
from launcher.config.direction import direction
from launcher.config.tree import Tree
from launcher.errors import UserError
from launcher.report.curves import as_curves, colour
from launcher.report.usage import usage_charts
from launcher.runs.disk import disk_use
from launcher.runs.files import Record, publishing
from launcher.runs.finding import locate
from launcher.runs.goodput import duration
from launcher.runs.metrics import kept_metrics, number
from launcher.runs.results import Goal
from launcher.runs.usage import read_usage

MOST_RUNS_DRAWN = 200
MOST_POINTS = 600  # of a curve
POINTS_PER_CHART = 20_000  # shared among the runs

_HERE = Path(__file__).parent
_PAGE_START = b"<!doctype html"
_SECTIONS = {"train": 0, "val": 1, "speed": 3}  # the others come in between


def default_file(names: Sequence[str]) -> Path:
    """Where the page goes without --out: into the folder of the one run or sweep, or else here."""
    if len(names) == 1:
        with suppress(UserError):  # a folder of runs
            return locate(names[0]) / "report.html"
    return Path.cwd() / "report.html"


def write_report(comparison: Comparison, out: Path) -> None:
    page = _render(comparison)
    try:
        if out.is_file() and not _is_a_page_or_empty(out):
            raise UserError(f"{out} exists, and is no HTML page. Choose another file with --out.")
        with publishing(out) as file:
            file.write(page.encode(errors="replace"))
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Choose another file with --out.") from None


def _is_a_page_or_empty(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_PAGE_START)).lower() in (_PAGE_START, b"")


def _render(comparison: Comparison) -> str:
    rows, drawn = comparison.rows, comparison.rows[:MOST_RUNS_DRAWN]
    status = rows[0].status
    script = "\n".join((_HERE / name).read_text(encoding="utf-8") for name in ("axes.js", "charts.js", "controls.js"))
    shared = {
        "comparison": comparison,
        "title": os.path.basename(os.path.commonpath([row.status.run.path for row in rows])),
        "now": time.strftime("%Y-%m-%d %H:%M %Z"),
        "data": {
            "runs": [_run_data(row, index) for index, row in enumerate(drawn)],
            "charts": _charts(drawn, comparison.goal),
            "usage": usage_charts(read_usage(status.run), status.history.attempts) if len(rows) == 1 else [],
        },
        "script": script,
        "script_hash": b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    if len(rows) > 1:
        results = dict.fromkeys(name for row in rows if row.is_command for name in row.results)
        states = Counter("diverged" if row.has_diverged else row.status.state_for_people for row in rows)
        return _templates().get_template("several.html").render(shared, results=list(results), states=states)
    previews = {path.stem: b64encode(path.read_bytes()).decode() for path in sorted(status.run.previews.glob("*.png"))}
    config = json.dumps(_without_nulls(status.run.config_values()), indent=2, ensure_ascii=False)
    own = {"row": rows[0], "status": status, "attempts": status.as_dict()["attempts"], "disk": disk_use(status.run)}
    return _templates().get_template("one.html").render(shared | own, previews=previews, config=config)


def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "duration": duration,
        "number": number,
        "result": lambda value: number(value) if value is None or type(value) is float else _setting(value),
        "thousands": "{:,}".format,
        "percent": "{:.1%}".format,
        "clock": lambda seconds: time.strftime("%b %d %H:%M:%S", time.localtime(seconds)),
        "setting": _setting,
    }
    return environment


def _setting(value: object) -> str:
    return value if isinstance(value, str) else "-" if value is None else json.dumps(value)


def _run_data(row: Row, index: int) -> Record:
    restarts = [attempt.start_step for attempt in row.status.history.attempts[1:] if attempt.start_step]
    return {
        "label": row.label,
        "colour": colour(index),
        "settings": {key: _setting(value) for key, value in row.settings.items() if value is not None},
        "state": row.status.state_for_people,
        "diverged": row.diverged_step,
        "restarts": sorted(row.survey.restarts)[:MOST_POINTS] if row.survey else restarts,
        "changes": [{"step": change.step, "text": str(change)} for change in row.changes if change.step is not None],
    }


def _charts(rows: list[Row], goal: Goal | None) -> list[Record]:
    curves: defaultdict[str, list[Record]] = defaultdict(list)
    for index, row in enumerate(rows):
        lines = kept_metrics(row.status.run, row.survey)
        for name, curve in as_curves(lines, min(MOST_POINTS, POINTS_PER_CHART // len(rows))).items():
            curves[name].append({"run": index, **curve.as_dict()})
    modes = {name: goal.mode if goal and name == goal.name else direction(name, Tree()) for name in curves}

    def place(name: str) -> tuple[object, ...]:
        return name != (goal and goal.name), _SECTIONS.get(name.partition("/")[0], 2), not name.endswith("loss"), name

    return [{"name": name, "mode": modes[name], "curves": curves[name]} for name in sorted(curves, key=place)]


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if value is not None
    }
