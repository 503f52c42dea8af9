"""One self-contained HTML page about a run."""

import base64
import io
import json
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.files import publishing, read_records
from launcher.runs.goodput import USES, duration
from launcher.slurm.status import status_of
from launcher.supervisor.status import Status

MAX_POINTS = 600

_COLOURS = dict(zip(USES, ("#2e8b57", "#e07b39", "#d1495b", "#3d7cc9", "#8e6bbf", "#edae49", "#a0a6ad"), strict=True))
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d232a; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1 { margin-bottom: 0; overflow-wrap: anywhere } h2 { margin-top: 1.8em } small, figcaption { color: #5b6570 }
table { border-collapse: collapse } th, td { text-align: left; padding: .25em 1.6em .25em 0; vertical-align: top }
tr { border-bottom: 1px solid #e3e6ea } pre { background: #f4f5f7; padding: 1em; overflow-x: auto; font-size: 13px }
.bar { display: flex; height: 28px; margin: .8em 0; background: #eef0f2; position: relative }
.bar b { position: absolute; height: 100%; min-width: 2px; color: #fff; text-align: center; overflow: hidden;
         box-shadow: -1px 0 #fff; line-height: 28px }
.key { display: inline-block; width: .8em; height: .8em; margin-right: .5em }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(320px, 100%), 1fr)); gap: 1em }
figure { margin: 0 0 1em } figcaption { overflow-wrap: anywhere } img { max-width: 100% } .wide { overflow-x: auto }
.preview { min-width: min(320px, 100%); image-rendering: pixelated }
"""


def write_report(run: Run, out: Path | None) -> Path:
    status = status_of(run)
    state = status.state + (f" ({status.detail})" if status.detail else "")
    if status.has_steps:
        state += f", step {status.step:,}" + (f" of {status.total_steps:,}" if status.total_steps else "")
    config = json.dumps(_without_nulls(run.config_values()), indent=2, ensure_ascii=False)
    page = f"""<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{escape(run.name)}</title><style>{_STYLE}</style>
<h1>{escape(run.name)}</h1><p>{escape(state)} <small>as of {time.strftime("%Y-%m-%d %H:%M %Z")}</small></p>
{_time_spent(status)}{_attempts(status)}{_curves(status)}{_previews(run)}
<h2>Config</h2><details><summary>As last used</summary><pre>{escape(config)}</pre></details></html>"""
    out = out or run.path / "report.html"
    try:
        with publishing(out) as file:
            file.write(page.encode(errors="replace"))
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Choose another file with --out.") from None
    return out


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if value is not None
    }


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{cell}" for cell in header)
    body = "".join("<tr>" + "".join(f"<td>{cell}" for cell in row) for row in rows)
    return f'<div class="wide"><table><tr>{head}{body}</table></div>'


def _time_spent(status: Status) -> str:
    spent = status.time
    if not spent.allocated:
        return "<p>The run has not started yet.</p>"
    if spent.goodput is None:
        return (
            f"<h2>Where the time went</h2><p>{duration(spent.allocated)} allocated, and {duration(spent.queued)} in "
            "the queue. The command reports no steps; with <code>launcher.Session</code> it has goodput and curves.</p>"
        )
    shares = {use: seconds / spent.allocated for use, seconds in spent.seconds.items()}
    bar = "".join(
        f'<div title="{use}" style="width:{share:.2%};background:{_COLOURS[use]}"></div>'
        for use, share in shares.items()
    )
    rows = [
        (
            f'<span class="key" style="background:{_COLOURS[use]}"></span>{use}',
            duration(spent.seconds[use]),
            f"{share:.1%}",
        )
        for use, share in shares.items()
    ]
    return (
        f"<h2>Where the time went</h2><p><b>Goodput {spent.goodput:.0%}</b> of {duration(spent.allocated)} allocated. "
        f'Besides that, {duration(spent.queued)} in the queue.</p><div class="bar">{bar}</div>'
        + _table(("Use", "Time", "Share"), rows)
    )


def _attempts(status: Status) -> str:
    if not (attempts := status.as_dict()["attempts"]):
        return ""
    start = attempts[0]["start_time"]
    span = max(attempts[-1]["end_time"] - start, 1e-3)
    bars, rows, failures = "", [], ""
    for number, attempt in enumerate(attempts, 1):
        seconds, failure = attempt["end_time"] - attempt["start_time"], attempt["failure"]
        colour = "#d1495b" if failure else "#2e8b57" if attempt["reason"] == "completed" else "#3d7cc9"
        left = (attempt["start_time"] - start) / span
        bars += f'<b style="left:{left:.2%};width:{seconds / span:.2%};background:{colour}">{number}</b>'
        started = time.strftime("%b %d %H:%M:%S", time.localtime(attempt["start_time"]))
        ended = "; ".join([attempt["reason"] or "still running", *attempt["notes"]])
        cells = (
            number,
            started,
            duration(seconds),
            f"{attempt['start_step']} to {attempt['end_step']}" if status.has_steps else "",
            attempt["ranks"],
            attempt["nodes"] or "local",
            ended,
        )
        rows.append([escape(str(cell)) for cell in cells])
        if failure:
            place = "" if failure["rank"] is None else f", rank {failure['rank']} on {failure['node']}"
            summary = escape(f"Attempt {number}{place}: {failure['message'].splitlines()[0][:160]}")
            text = escape(failure["traceback"] or failure["message"])
            failures += f"<details><summary>{summary}</summary><pre>{text}</pre></details>"
    header = ("#", "Started", "Time", "Steps", "Ranks", "Nodes", "Why it ended")
    return (
        f"<h2>Attempts</h2><small>Over {duration(span)}; the gaps are time without an allocation.</small>"
        f'<div class="bar">{bars}</div>{_table(header, rows)}<p>{failures}'
    )


def _curves(status: Status) -> str:
    series: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
    for record in read_records(status.run.metrics):
        for key, value in record.items():
            if key != "step" and value is not None:
                series[key].append((record["step"], value))
    restarts = [attempt.start_step for attempt in status.history.attempts[1:] if attempt.start_step]
    order = {"train": 0, "val": 1, "speed": 3}
    keys = sorted(series, key=lambda key: (order.get(key.partition("/")[0], 2), not key.endswith("/loss")))
    figures = "".join(
        _figure(f"{key}: {series[key][-1][1]:.4g}", "image/svg+xml", _plot(series[key], restarts)) for key in keys
    )
    return (
        f'<h2>Curves</h2><small>By step. A dotted line marks a restart.</small><div class="grid">{figures}</div>'
        if keys
        else ""
    )


def _plot(points: list[tuple[int, float]], restarts: list[int]) -> bytes:
    size = -(-len(points) // MAX_POINTS)
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    figure = Figure(figsize=(4, 2.2), layout="constrained")
    axes = figure.subplots()
    values = [sum(value for _, value in group) / len(group) for group in groups]
    axes.plot([group[-1][0] for group in groups], values, ".-" if len(groups) < 40 else "-", color="#3d7cc9")
    for step in restarts:
        axes.axvline(step, color="#a0a6ad", linestyle=":", linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(axis="x", nbins=5, integer=True)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    return svg.getvalue()


def _previews(run: Run) -> str:
    figures = "".join(
        _figure(path.stem, "image/png", path.read_bytes(), "preview") for path in sorted(run.previews.glob("*.png"))
    )
    return f"<h2>Previews</h2>{figures}" if figures else ""


def _figure(caption: str, kind: str, data: bytes, style: str = "") -> str:
    source = f"data:{kind};base64,{base64.b64encode(data).decode()}"
    text = escape(caption)
    return f'<figure><figcaption>{text}</figcaption><img class="{style}" alt="{text}" src="{source}"></figure>'
