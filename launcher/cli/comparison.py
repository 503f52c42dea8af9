"""A comparison of runs as a table, as JSON and as CSV."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from launcher.actions.comparing import Comparison, Row, SeedGroup
from launcher.cli.text import plural, table
from launcher.runs.files import Record
from launcher.runs.goodput import duration
from launcher.runs.metrics import number

# What a spreadsheet would take for a formula, or for a number or a date.
_NOT_PLAIN_TEXT = re.compile(r"\s*[=+\-@]|[\t\r]|[\d.][\d\s.,:/%eE+-]*$")


def as_records(comparison: Comparison, by_seed: bool) -> list[Record]:
    goal = comparison.goal
    common = {"by": goal and goal.name, "mode": goal and goal.mode}
    if by_seed:
        return [_group_record(group, comparison.group_keys, common) for group in comparison.seed_groups()]
    return [_run_record(row, common) for row in comparison.rows]


def as_csv(records: list[Record]) -> str:
    """A column for each setting."""
    text = io.StringIO()
    fields, keys = [name for name in records[0] if name != "settings"], list(records[0]["settings"])
    rows = [[*fields, *(f"settings.{key}" if key in fields else key for key in keys)]]
    rows += [[*(record[name] for name in fields), *record["settings"].values()] for record in records]
    csv.writer(text).writerows(map(_csv_cell, row) for row in rows)
    return text.getvalue()


def as_table(comparison: Comparison, by_seed: bool) -> str:
    columns: Sequence[str]
    if by_seed:
        keys, columns = comparison.group_keys, ("MEAN", "STD", "SEEDS")
        lines = [(group.rows, _group_results(group)) for group in comparison.seed_groups()]
    else:
        keys, columns = comparison.keys, ("BEST", "STEP", "LAST")
        lines = [([row], _run_results(row)) for row in comparison.rows]
    hours = "GPU-HOURS" if comparison.uses_gpus else "RANK-HOURS"
    cells: list[Sequence[object]] = [("RUN", *map(_shown, keys), *columns, "STATE", "TIME", hours, "")]
    for rows, results in lines:
        first, cost = rows[0], _shared_fields(rows)
        settings = (_shown(first.settings[key]) for key in keys)
        used = duration(cost["seconds"]), f"{cost['gpu_hours' if comparison.uses_gpus else 'rank_hours']:,.2f}"
        cells.append((_shown(first.label), *settings, *results, _states(rows), *used, _changes(first)))
    return f"{_heading(comparison)}\n\n{table(cells)}"


def warnings(comparison: Comparison) -> list[str]:
    """About the first run of which something is left out."""
    rows = [row for row in comparison.rows if row.left_out]
    more = [f"Something is left out of {plural(len(rows) - 1, 'other run')} too."] if len(rows) > 1 else []
    return [f"{_shown(row.label)}: {sentence}" for row in rows[:1] for sentence in row.left_out] + more


def _run_results(row: Row) -> tuple[object, ...]:
    return _number(row.value), row.best and row.best.step, row.last and number(row.last.value)


def _group_results(group: SeedGroup) -> tuple[object, ...]:
    counted, seeds = len(group.values), len(group.rows)
    return _number(group.mean), _number(group.deviation), seeds if counted == seeds else f"{counted} of {seeds}"


def _heading(comparison: Comparison) -> str:
    if comparison.goal is None:
        return "In no order: the runs have logged no loss or other usual result. Name a result with --by."
    return f"By {_shown(str(comparison.goal))}."


def _run_record(row: Row, common: Record) -> Record:
    return {
        "run": str(row.status.run.path),
        "settings": row.settings,
        **common,
        "best": row.value,
        "best_step": row.best and row.best.step,
        "last": row.last and row.last.value,
        "state": row.status.state,
        "diverged_step": row.diverged_step,
        "pruned_step": row.status.pruned_step,
        **_shared_fields([row]),
    }


def _group_record(group: SeedGroup, keys: list[str], common: Record) -> Record:
    return {
        "run": str(group.rows[0].status.run.path),
        "settings": {key: group.rows[0].settings[key] for key in keys},
        **common,
        "mean": group.mean,
        "std": group.deviation,
        "seeds": len(group.values),
        "runs": [str(row.status.run.path) for row in group.rows],
        "state": _states(group.rows),
        **_shared_fields(group.rows),
    }


def _shared_fields(rows: list[Row]) -> Record:
    return {
        "seconds": sum(row.status.time.allocated for row in rows),
        "rank_hours": sum(row.rank_hours for row in rows),
        "gpu_hours": sum(row.gpu_hours for row in rows),
        "changes": [change._asdict() for change in rows[0].changes],
    }


def _states(rows: list[Row]) -> str:
    states = Counter(map(_state, rows))
    return ", ".join(f"{count} {state}" if len(states) > 1 else state for state, count in states.items())


def _state(row: Row) -> str:
    state = row.status.state_for_people
    if row.has_diverged:
        return f"diverged at step {row.diverged_step} ({state})"
    return state if row.status.pruned_step is None else f"pruned at step {row.status.pruned_step}"


def _changes(row: Row) -> str | None:
    """A column has only a setting's latest value."""
    changes = [f"{change}{'' if change.step is None else f' at step {change.step}'}" for change in row.changes]
    return _shown(f"({'; '.join(changes)})" if changes else "")


def _number(value: float | None) -> str | None:
    return None if value is None else number(value)


def _shown(value: Any) -> str | None:
    """On one line, and with nothing that a terminal would obey."""
    if value is None or (isinstance(value, str) and value.isprintable()):
        return value
    return json.dumps(value)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value) if value else ""
    return f"'{value}" if isinstance(value, str) and _NOT_PLAIN_TEXT.match(value) else value
