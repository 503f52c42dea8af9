"""Reads metrics.jsonl, which may have millions of lines, and is never held whole."""

import io
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import NoneType
from typing import IO, Any

import msgspec

from launcher.runs.directory import Run
from launcher.runs.files import Record
from launcher.runs.history import read_history

Values = dict[str, float | None]  # by name; None for one that is not finite

BLOCK_BYTES = 2**18
_LARGEST = sys.float_info.max
_DECIMAL = re.compile(r"[+-]?(\d+\.\d+(e[+-]?\d+)?|\d+e[+-]\d+|nan|inf|infinity)", re.IGNORECASE)


def read_metrics(run: Run, name: str | None = None) -> Iterator[Record]:
    """Each line that has a step. With `name`, only those that hold it, which is quicker."""
    with _open(run) as file:
        yield from _records(file, name)


@dataclass
class Survey:
    """What is in a file that a script has written itself, and that nobody has cut off at a restart."""

    latest: Values = field(default_factory=dict)
    restarts: set[int] = field(default_factory=set)  # the steps that it has gone back to
    has_one_count: bool = True  # false if some names count epochs, say, or come late
    unusable_lines: int = 0
    quoted: set[str] = field(default_factory=set)  # names with a number that was written as text

    @property
    def left_out(self) -> list[str]:
        """A sentence for each kind of thing that cannot be used."""
        found = []
        if count := self.unusable_lines:
            lines = "1 line of metrics.jsonl is" if count == 1 else f"{count:,} lines of metrics.jsonl are"
            found.append(f'{lines} left out. Make each a JSON object with a number as its "step".')
        if self.quoted:
            found.append(f"Values of {min(self.quoted)!r} are left out. Write them without quotes.")
        return found


def survey_metrics(run: Run) -> Survey:
    survey, last_steps, before = Survey(), dict[str, float](), -math.inf
    with _open(run) as file:
        for line in file:
            if (record := _parse(line)) is None:
                survey.unusable_lines += line.endswith(b"\n") and not line.isspace()
                continue
            step, numbers = record["step"], _numbers(record, by_script=True)
            if numbers and step < before:
                if all(last_steps.get(name, -math.inf) >= step for name in numbers):
                    survey.restarts.add(step)
                else:
                    survey.has_one_count = False
            before = step if numbers else before
            last_steps.update((name, step) for name in numbers)
            survey.latest |= numbers
            if len(numbers) < len(record) - 1:
                survey.quoted.update(name for name, value in record.items() if _is_quoted_number(value))
    return survey


def last_of_a_script(run: Run) -> tuple[float | None, Values]:
    """The last step that a script has written, and the latest value of each name. It reads only the last block."""
    step, latest = None, Values()
    with _open(run) as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - BLOCK_BYTES))
        for record in _records(file.read(BLOCK_BYTES).splitlines(), None):
            step = record["step"]
            latest |= _numbers(record, by_script=True)
    return step, latest


def kept_metrics(run: Run, survey: Survey | None, name: str | None = None) -> Iterator[tuple[int, Values]]:
    """Steps with their values, from the last to the first. `survey` is None for a file that launcher has written.

    A value is discarded if its name comes again at the same or an earlier step. Where all names count the same
    steps, so is all that lies beyond a step that the script has gone back to.
    """
    goes_back = survey is not None and survey.has_one_count and bool(survey.restarts)
    lowest, lowest_of = math.inf, dict[str, float]()
    with _open(run) as file:
        for record in _records((line for _, line in _lines_backwards(file)), None if goes_back else name):
            step = record["step"]
            values = _numbers(record if goes_back or name is None else {name: record[name]}, survey is not None)
            if not values or (goes_back and step > lowest):
                continue
            if step < lowest:
                lowest = step
            else:
                values = {each: value for each, value in values.items() if step < lowest_of.get(each, math.inf)}
            for each in values:
                lowest_of[each] = step
            if name in values if name else values:
                yield step, values


def read_metrics_from(run: Run, first_step: int) -> Iterator[Record]:
    """The lines from that step on that are there now. The last may get more values, so it is worth reading again."""
    with _open(run) as file:
        start = end = file.seek(0, os.SEEK_END)
        for offset, line in _lines_backwards(file):
            if (record := _parse(line)) and record["step"] < first_step:
                break
            start = offset
        file.seek(start)
        while file.tell() < end and (line := file.readline()).endswith(b"\n"):
            if record := _parse(line):
                yield record


class MetricsTail:
    """Reads what is added to the file. If what it read last has been cut off or rewritten, it begins again."""

    def __init__(self, run: Run) -> None:
        self._run, self._offset, self._line = run, 0, b""

    def read(self) -> Iterator[tuple[float, Values]]:
        """Steps with their values. The last line comes again, since it may have been given more values."""
        by_script = self._run.metrics.parent != self._run.home
        with _open(self._run) as file:
            file.seek(self._offset)
            is_unchanged = file.readline().startswith(self._line.removesuffix(b"}\n"))
            offset = file.seek(self._offset if is_unchanged else 0)
            for line in file:
                if record := _parse(line):
                    yield record["step"], _numbers(record, by_script)
                    self._offset, self._line = offset, line
                offset += len(line)


def as_line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def drop_steps_from(run: Run, first_step: int, since: int = 0) -> tuple[Record, Values]:
    """Cuts the file off before `first_step`. Returns its last line, and each name's latest value from step `since` on.

    The values that the last attempt has reported spare reading more than the file's end.
    """
    attempts = (each for each in reversed(read_history(run).attempts) if (each.end_step or 0) >= since)
    reported = next((attempt.metrics for attempt in attempts if attempt.metrics), {})
    last: Record = {}
    latest: Record = {}
    dropped: set[str] = set()
    with run.metrics.open("a+b") as file:
        start, last_line = 0, b""
        for offset, line in _lines_backwards(file):
            if (record := _parse(line)) is None:
                continue
            if record["step"] >= first_step and not last:
                dropped.update(record)
                continue
            if not last:
                last, start, last_line = record, offset, line
            if record["step"] < since:
                break
            latest = record | latest
            # The report may be a moment older than the file, so one block is read in any case.
            if reported and start - offset > BLOCK_BYTES and dropped <= latest.keys():
                break
        if last and last_line != as_line(last):  # the writer must know its length, to add values to it
            file.truncate(start)
            file.write(as_line(last))
        else:
            file.truncate(start + len(last_line))
    values = reported | latest
    return last, {name: values[name] for name in values if name != "step" and (name in latest or name not in dropped)}


def finite(value: Any) -> float | None:
    """The value if it is a finite number, or else None. A command that writes the file may put anything there."""
    return value if type(value) in (int, float) and -_LARGEST <= value <= _LARGEST else None


def number(value: float | None) -> str:
    """As tables and reports show it."""
    if (value := finite(value)) is None:
        return "nan"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def _is_quoted_number(value: Any) -> bool:
    return isinstance(value, str) and bool(_DECIMAL.fullmatch(value))


def _open(run: Run) -> IO[bytes]:
    try:
        return run.metrics.open("rb")
    except FileNotFoundError:
        return io.BytesIO()


def _records(lines: Iterable[bytes], name: str | None) -> Iterator[Record]:
    # Some libraries escape a slash, and some all that is not ASCII.
    wanted = json.dumps(name.rpartition("/")[2])[1:].encode() if name and name.isascii() else b""
    for line in lines:
        if wanted in line and (record := _parse(line)) and (name is None or name in record):
            yield record


def _numbers(record: Record, by_script: bool) -> Values:
    """launcher writes null for a value that is not finite. A script writes NaN, and null where it has no value."""
    kinds = (float, int) if by_script else (float, int, NoneType)
    return {
        name: value if value is not None and -_LARGEST <= value <= _LARGEST else None
        for name, value in record.items()
        if type(value) in kinds and name != "step"
    }


def _parse(line: bytes) -> Record | None:
    """A line's record, or None if it has no step or is cut short, as a writer that was killed may leave it."""
    try:
        record = msgspec.json.decode(line)
    except ValueError:
        try:
            record = json.loads(line)  # several times slower, but it takes the NaN that a command may write
        except ValueError:
            return None
    return record if isinstance(record, dict) and finite(record.get("step")) is not None else None


def _lines_backwards(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """The file's lines from the last to the first, each with its offset."""
    position = offset = file.seek(0, os.SEEK_END)
    unfinished = b""
    while position:
        size = min(position, BLOCK_BYTES)
        position = file.seek(position - size)
        lines = (file.read(size) + unfinished).splitlines(keepends=True)
        unfinished = lines.pop(0) if position else b""
        for line in reversed(lines):
            offset -= len(line)
            yield offset, line
