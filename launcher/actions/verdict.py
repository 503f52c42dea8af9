"""Compares the rehearsals of `verify`, and words the first difference with its likely cause."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from launcher.runs.rehearsal import DIGEST, FLOATS, fingerprints

MAX_NAMED = 4

_SAVED_ONCE_CHANGED = re.compile(r"^variables\.|\.attributes\.")

Prints = dict[str, str]


class Moment(msgspec.Struct):
    """One rank's record of its state between two steps, as `Recorder` writes it."""

    moment: str
    step: int
    rank: int
    attempt: int
    time: float
    state: Prints
    suspects: Prints = {}  # they are not saved, so they only word the advice
    files: dict[str, Prints] = {}  # under command.checkpoints
    restored: Prints | None = None  # the state that the attempt began with, in its first record
    restored_at: int = 0
    epoch: int | None = None  # that has just ended
    is_accumulating: bool = False
    has_validated: bool = False  # since the last moment
    is_plain: bool = False  # of a script with no Session
    is_end: bool = False

    @staticmethod
    def read(path: Path) -> "Moment":
        return msgspec.json.decode(path.read_bytes(), type=Moment)


class Rehearsed(NamedTuple):
    moments: list[Moment]  # in the order in which they came
    logged: list[dict[str, Any]]
    interruptions: dict[int, str]  # what has ended each attempt
    failure: str | None

    @property
    def last_step(self) -> int:
        return max((each.step for each in self.moments), default=0)


class Verdict(NamedTuple):
    is_same: bool
    text: str


class Difference(NamedTuple):
    expected: Moment
    found: Moment
    values: dict[str, tuple[str | None, str | None]]  # by name; None for one that is missing

    @property
    def place(self) -> str:
        if self.found.files:
            return "in the files that it has saved"
        return f"after step {self.expected.step}" + (f" on rank {self.found.rank}" if self.found.rank else "")

    def listed(self, usually: str) -> list[str]:
        """A line for each object."""
        objects: dict[str, list[str]] = {}
        for key in self.values:
            objects.setdefault(".".join(key.split(".")[: 1 + bool(self.found.files)]), []).append(key)
        lines = []
        for key, *others in list(objects.values())[: 2 * MAX_NAMED]:
            more = f", and {len(others)} more of its values" if others else ""
            lines.append(f"  {_contrast(key, *self.values[key], usually)}{more}")
        return lines


def judge_determinism(first: Rehearsed, second: Rehearsed) -> Verdict | None:
    """Only floating-point tensors count, where there are any. A time or an unused generator may differ harmlessly."""
    has_tensors = any(text[0] == FLOATS for each in first.moments for text in _all_values(each))
    for difference in _differences(first, second):
        values = {
            key: pair
            for key, pair in difference.values.items()
            if any(text and text[0] == FLOATS for text in pair) or not (has_tensors or "random" in key)
        }
        if values:
            head = f"Not deterministic: two undisturbed runs differ {difference.place}, so no resume can be judged."
            listed = difference._replace(values=values).listed("in the first")
            return Verdict(False, "\n".join([head, *listed, *_why_not_deterministic(first, difference)]))
    if first.last_step != second.last_step:
        steps = f"{first.last_step} and {second.last_step}"
        return Verdict(False, f"Not deterministic: two undisturbed runs end after {steps} steps.\nFix: {_NO_CLOCK}")
    return None


def judge(first: Rehearsed, second: Rehearsed, interrupted: Rehearsed) -> Verdict:
    noise = [*_differences(first, second), *_logged_differences(first, second)]
    varying = {_family(key) for each in noise for key in each.values}
    for difference in (*_differences(first, interrupted), *_logged_differences(first, interrupted)):
        if values := {key: pair for key, pair in difference.values.items() if _family(key) not in varying}:
            return Verdict(False, _wrong_resume(difference._replace(values=values), first, second, interrupted))
    done = _in_words(interrupted.interruptions.values())
    if interrupted.failure:
        return Verdict(False, f"Different: the run does not go on after {done}.\n{interrupted.failure}")
    if interrupted.last_step != first.last_step:
        steps = f"{interrupted.last_step} steps, and undisturbed after {first.last_step}"
        return Verdict(False, f"Different: with {done}, the run ends after {steps}.\nFix: Save the count of steps.")
    if why := _why_nothing_is_shown(first, interrupted):
        return Verdict(False, f"Not verified: {why}")
    ranks = len({each.rank for each in first.moments})
    what = f"all saved state{f' of {ranks} ranks' * (ranks > 1)} after each of {first.last_step} steps"
    if any(each.is_plain for each in first.moments):
        what = f"the parameters and the optimizer after each of {first.last_step} updates"
    if first.moments[-1].files:
        what = f"{what}, and " * bool(first.last_step) + "the files under command.checkpoints"
    lines = [f"The same, bit for bit: {what}.", *(f"  through {each}" for each in interrupted.interruptions.values())]
    if varying:
        lines.append(f"Left out, since they differ between undisturbed runs too: {_some(sorted(varying, key=len))}.")
    if not any(each.is_plain or each.is_end or each.epoch is not None or each.has_validated for each in first.moments):
        lines.append("No epoch ended and no validation came. To try those, raise --steps or use less data.")
    return Verdict(True, "\n".join(lines))


def _why_nothing_is_shown(first: Rehearsed, interrupted: Rehearsed) -> str | None:
    if not interrupted.interruptions:
        return "the command ended before it could be interrupted. Give it more to do."
    if any(each.is_plain for each in first.moments) and not any(
        each.restored and each.restored_at for each in interrupted.moments
    ):
        return (
            "the script began at step 0 after every interruption.\n"
            "Fix: Have it load its checkpoint, or give --resume-with. If it saves only later, raise --steps."
        )
    saved, again = (each.moments[-1].files.keys() if each.moments else set() for each in (first, interrupted))
    if saved and not saved & again:
        return f"only the undisturbed run has saved {_some(sorted(saved))}."
    return None


def _differences(expected: Rehearsed, found: Rehearsed) -> Iterator[Difference]:
    """A resume may pass over a moment, such as the end of an epoch, and a stop may add a file."""
    theirs = {(each.moment, each.rank): each for each in found.moments}
    for moment in sorted(expected.moments, key=lambda each: (each.is_end, each.time)):
        if other := theirs.get((moment.moment, moment.rank)):
            values = _unequal(moment.state, other.state)
            # An attribute is saved once it has changed, as a library's own may in the resume itself.
            values = {key: pair for key, pair in values.items() if pair[0] or not _SAVED_ONCE_CHANGED.search(key)}
            for name in sorted(moment.files.keys() & other.files.keys()):
                values |= _unequal(moment.files[name], other.files[name])
            if values:
                yield Difference(moment, other, values)


def _logged_differences(expected: Rehearsed, found: Rehearsed) -> Iterator[Difference]:
    """Before the last step, whose line a stop may have cut short."""

    def as_moments(rehearsed: Rehearsed) -> Rehearsed:
        attempts = {each.step: each.attempt for each in rehearsed.moments if each.rank == 0}
        lines: dict[int, Prints] = {step: {} for step in range(min(expected.last_step, found.last_step))}
        for line in rehearsed.logged:
            values = {name: value for name, value in line.items() if name != "step" and "speed/" not in name}
            lines.get(line["step"], {}).update(fingerprints(values, "logged"))
        moments = [Moment(str(step), step, 0, attempts.get(step, 1), step, state) for step, state in lines.items()]
        return rehearsed._replace(moments=moments)

    return _differences(as_moments(expected), as_moments(found))


def _unequal(expected: Prints, found: Prints) -> dict[str, tuple[str | None, str | None]]:
    pairs = {key: (expected.get(key), found.get(key)) for key in expected | found}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _all_values(moment: Moment) -> Iterator[str]:
    for prints in (moment.state, *moment.files.values()):
        yield from prints.values()


def _family(key: str) -> str:
    """The items of a list go together, since two of many times may happen to be equal."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", key)


def _wrong_resume(difference: Difference, first: Rehearsed, second: Rehearsed, interrupted: Rehearsed) -> str:
    before = [text for attempt, text in interrupted.interruptions.items() if attempt < difference.found.attempt]
    head = f"Different {difference.place}" + (f", following {before[-1]}:" if before else ":")
    cause, fix = _cause(difference, first, interrupted)
    lines = [head, *difference.listed("undisturbed"), f"Likely cause: {cause}"]
    moment, rank = difference.expected.moment, difference.expected.rank
    again = next((each.suspects for each in second.moments if (each.moment, each.rank) == (moment, rank)), {})
    steady = {key: text for key, text in difference.expected.suspects.items() if again.get(key) == text}
    return "\n".join([*lines, *_suspects(steady, difference.found.suspects, "undisturbed"), f"Fix: {fix}"])


def _cause(difference: Difference, first: Rehearsed, interrupted: Rehearsed) -> tuple[str, str]:
    found, keys = difference.found, list(difference.values)
    if found.files:
        return (
            "the script does not load all that it saves, or keeps a log among its checkpoints.",
            "Restore those values, or narrow command.checkpoints to the checkpoints.",
        )
    lost = [key for key in _not_restored(found, first, interrupted) if key in keys]
    if found.is_plain:
        for part, what in _PARTS_OF_A_SCRIPT.items():
            if any(key.startswith(part) for key in lost or keys) and (lost or part == "optimizer.param_groups"):
                return f"the script's checkpoint does not bring back {what}.", "Save and load that state_dict() too."
        return (
            "the weights and the optimizer came back, but not the place in the data, a generator or other state.",
            "Put those in the script's checkpoint, or let a launcher.Session save them.",
        )
    if lost:
        return (
            f"{_some(lost)} was saved, but was not the same once it had been loaded.",
            "Have load_state_dict() restore all that state_dict() returns.",
        )
    if any(key.startswith("random.") for key in keys):
        return "other random numbers are drawn after a resume, as by a loader or a set-up that runs again.", _SAVE_IT
    if all(key.startswith("logged.") for key in keys):
        return "a logged value comes from state that is not saved, or from the process itself.", _SAVE_IT
    return "the steps depend on state that no checkpoint has, as in an iterator or a file.", _SAVE_IT


def _not_restored(found: Moment, first: Rehearsed, interrupted: Rehearsed) -> list[str]:
    """What that attempt began with, though the undisturbed run never had it at that step."""
    own = (each for each in interrupted.moments if (each.attempt, each.rank) == (found.attempt, found.rank))
    if not (start := next((each for each in own if each.restored), None)) or not start.restored:
        return []
    saved = [each.state for each in first.moments if (each.step, each.rank) == (start.restored_at, start.rank)]
    objects = {key.partition(".")[0] for key in start.restored}
    keys = [key for state in saved[:1] for key in state | start.restored if key.partition(".")[0] in objects]
    return [key for key in keys if all(state.get(key) != start.restored.get(key) for state in saved)]


def _why_not_deterministic(first: Rehearsed, difference: Difference) -> list[str]:
    own = [each for each in first.moments if each.rank == difference.expected.rank]
    unseeded = [
        seeding
        for key, seeding in _SEEDING.items()
        if any(name.startswith(key) for name in difference.values)
        and len({text for each in own for name, text in each.state.items() if name.startswith(key)})
        > sum(name.startswith(key) for name in own[0].state)  # the steps draw from it
    ]
    if unseeded:
        return ["Likely cause: a random generator is not seeded.", f"Fix: Call {_in_words(unseeded)} at the start."]
    return [
        "Likely cause: an unseeded generator, the clock, a file that outlives a run, or a GPU's kernels.",
        *_suspects(difference.expected.suspects, difference.found.suspects, "in the first"),
        f"Fix: Seed every generator. {_NO_CLOCK} On a GPU, use torch.use_deterministic_algorithms(True), "
        "or train.deterministic for a Job.",
    ]


def _suspects(expected: Mapping[str, str], found: Mapping[str, str], usually: str) -> list[str]:
    """Those inside an object go first, since a script's own variables mostly hold what follows from the cause."""
    keys = [key for key in expected if found.get(key, expected[key]) != expected[key]]
    keys.sort(key=lambda key: "." not in key.partition(" in ")[0])
    return [f"  Look at: {_contrast(key, expected[key], found[key], usually)}" for key in keys[:MAX_NAMED]]


def _contrast(key: str, expected: str | None, found: str | None, usually: str) -> str:
    if expected is None or found is None:
        return f"{key} is missing" if found is None else f"{key} is extra"
    return key if {expected[0], found[0]} & {DIGEST, FLOATS} else f"{key} is {found} ({usually}: {expected})"


def _some(names: list[str]) -> str:
    more = [f"{len(names) - MAX_NAMED} more"] if len(names) > MAX_NAMED else []
    return _in_words([*names[:MAX_NAMED], *more])


def _in_words(items: Iterable[str]) -> str:
    *others, last = [*items] or ["its start"]
    return f"{', '.join(others)} and {last}" if others else last


_NO_CLOCK = "Let nothing that trains depend on the time."
_SAVE_IT = (
    "Give that state to the Session, or return it from a state_dict() that is saved, or derive it from the step. "
    "A file is not wound back after a kill."
)
_SEEDING = {
    "random.torch": "torch.manual_seed()",
    "random.cuda": "torch.manual_seed()",
    "random.numpy": "numpy.random.seed()",
    "random.python": "random.seed()",
}
_PARTS_OF_A_SCRIPT = {
    "parameters": "the model's weights",
    "optimizer.state": "the optimizer's state",
    "optimizer.param_groups": "the optimizer's settings or their scheduler",
}
