"""Lengths of time, as SLURM writes them or with units."""

import math
import re
from typing import Any

_SLURM = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_WITH_UNIT = r"(\d+(?:\.\d+)?)\s*(d|h|m|s)(?:ays?|ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)?\s*"
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def to_seconds(value: Any) -> float:
    """SLURM's forms (a bare number is minutes, `30:00` is half an hour), or units as in `90m` and `1h30m`."""
    text = str(value).strip().lower()
    if match := _SLURM.fullmatch(text):
        days, *fields = match.groups()
        units = (3600, 60, 1) if days or fields[2] else (60, 1, 0)
        seconds: float = int(days or 0) * 86400 + sum(int(n or 0) * unit for n, unit in zip(fields, units, strict=True))
    elif re.fullmatch(f"(?:{_WITH_UNIT})+", text):
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(_WITH_UNIT, text))
    else:
        seconds = 0
    if seconds <= 0:
        raise ValueError(f"{value!r} is not a length of time. Write 12:00:00, 2-00:00:00, 90m or 4h.")
    return seconds


def to_clock(value: Any) -> str:
    """A length of time as SLURM prints it."""
    minutes, seconds = divmod(math.ceil(to_seconds(value)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return (f"{days}-" if days else "") + f"{hours:02}:{minutes:02}:{seconds:02}"
