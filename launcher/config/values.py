"""The types of config values that are checked, or brought into one spelling, as they are read."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from launcher.config.durations import to_clock
from launcher.config.validation import yes_or_no

# Options of sbatch and srun for which `no` is a word, and does not switch them off.
_TEXT_OPTIONS = ("account", "comment", "constraint", "job-name", "partition", "qos", "reservation", "wckey")


def node_counts(nodes: int | str) -> range:
    fewest, _, most = str(nodes).partition("-")
    return range(int(fewest), int(most or fewest) + 1)


def _nodes(value: Any) -> int | str:
    """Checks a value of --nodes. A range stays text, and anything else becomes a number."""
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    text = re.sub(r"\s*[-\N{EN DASH}]\s*", "-", text.strip())
    if not re.fullmatch(r"\+?\d{1,6}(-\d{1,6})?", text) or not (counts := node_counts(text)) or counts[0] == 0:
        raise ValueError(f"{value!r} is not a number of nodes. Write 4, or a range such as 2-8 with the fewest first.")
    return counts[0] if len(counts) == 1 else f"{counts[0]}-{counts[-1]}"


def _one_line(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f\\]", text):
        raise ValueError(
            f"{text!r} has a line break, control character or backslash, which sbatch misreads. Remove it."
        )
    return text


def _memory(value: Any) -> str:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])I?B?)?", str(value).strip().upper())):
        raise ValueError(f"{value!r} is not an amount of memory. Write 64G or 500M.")
    amount, unit = float(match[1]), match[2] or "M"
    if amount.is_integer():
        return f"{int(amount)}{unit}"
    return f"{max(1, round(amount * 1024.0 ** ('KMGT'.index(unit) - 1)))}M"  # SLURM takes no fractions


def _option_names(options: dict[str, Any]) -> dict[str, Any]:
    for name in options:
        if not re.fullmatch(r"(--)?[a-z][a-z0-9_-]+", name):
            raise ValueError(f"{name!r} is not an option's long name. Write it as in `mail-type: END`.")
    named = {name.removeprefix("--").replace("_", "-"): value for name, value in options.items()}
    return {name: value if name in _TEXT_OPTIONS else yes_or_no(value) for name, value in named.items()}


def _variable_names(variables: dict[str, str]) -> dict[str, str]:
    for name in variables:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"{name!r} is not a variable's name. Use letters, digits and underscores.")
    return variables


def _mail_address(text: str) -> str:
    if not re.fullmatch(r"\w[\w.+'@-]*(,\w[\w.+'@-]*)*", address := re.sub(r"\s*,\s*", ",", text.strip())):
        raise ValueError(f"{text!r} is not a mail address. Write one such as me@example.org.")
    return address


def _signal_name(value: Any) -> str:
    name = str(value).upper().removeprefix("SIG")
    return "none" if name == "NONE" else name


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Line = Annotated[str, AfterValidator(_one_line)]
Duration = Annotated[str, BeforeValidator(to_clock)]
Options = Annotated[dict[str, bool | int | Line | None], AfterValidator(_option_names)]
Memory = Annotated[str, BeforeValidator(_memory)]
Variables = Annotated[dict[str, str], AfterValidator(_variable_names)]
MailAddress = Annotated[str, AfterValidator(_mail_address)]
SignalName = Annotated[Literal["TERM", "INT", "USR1", "USR2", "none"], BeforeValidator(_signal_name)]
Nodes = Annotated[int | str, BeforeValidator(_nodes)]
