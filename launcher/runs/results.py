"""The result that runs are judged by, and a run's best value of it."""

import json
import re
from collections.abc import Container, Iterable
from typing import Literal, NamedTuple

from launcher.runs.directory import Run
from launcher.runs.files import Record
from launcher.runs.metrics import finite, read_metrics

Mode = Literal["min", "max"]

_LOWER_IS_BETTER = re.compile(r"loss|perplexity|(?<![a-z])(err|errors?)(?![a-z])")
_HIGHER_IS_BETTER = re.compile(
    r"accuracy|precision|recall|reward|score|per_second"
    r"|(?<![a-z])(acc|auc|auroc|m?ap|m?iou|f1|r2|top_?\d+|dice|psnr|ssim|bleu|rouge\w?|return)(?![a-z])"
)


class Result(NamedTuple):
    value: float | None  # None if it was not finite
    step: int | None


class Goal(NamedTuple):
    name: str
    mode: Mode

    def __str__(self) -> str:
        return f"{self.name}, {'lowest' if self.mode == 'min' else 'highest'} first"

    def badness(self, value: float | None) -> float:
        """A key that sorts the best value first, and a missing one last."""
        if value is None:
            return float("inf")
        return value if self.mode == "min" else -value


def usual_mode(name: str) -> Mode | None:
    """Whether a result of this name is usually minimised or maximised, by the last part of it that is known."""
    for part in reversed(name.lower().split("/")):
        if _LOWER_IS_BETTER.search(part):
            return "min"
        if _HIGHER_IS_BETTER.search(part):
            return "max"
    return None


def best_and_last(run: Run, goal: Goal, steps: Container[int] | None = None) -> tuple[Result | None, Result | None]:
    """A run's best result and its last. Of equal ones the earliest is the best. With `steps`, only those count."""
    best = last = None
    for record in _records_with(run, goal.name):
        if steps is None or record.get("step") in steps:
            last = Result(finite(record[goal.name]), record.get("step"))
            if goal.badness(last.value) < goal.badness(best.value if best else None):
                best = last
    return best, last


def written_names(run: Run) -> list[str]:
    """The names of all the numbers in metrics.jsonl and results.json, for a command that writes those itself."""
    names: dict[str, None] = {}
    for records in (read_metrics(run), [final_results(run)]):
        for record in records:
            names.update((name, None) for name in record if name not in names and finite(record[name]) is not None)
    return [name for name in names if name != "step"]


def final_results(run: Run) -> Record:
    """What results.json has. Empty if a command has written something else under that name."""
    try:
        values = json.loads(run.results.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return values | {"step": finite(values.get("step"))} if isinstance(values, dict) else {}


def _records_with(run: Run, name: str) -> Iterable[Record]:
    record = None
    for record in read_metrics(run, name):
        yield record
    if record is None and name in (results := final_results(run)):
        yield results
