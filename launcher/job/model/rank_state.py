"""State that follows a rank's own data, such as a running mean. A checkpoint has rank 0's, and what differs from it."""

from collections import OrderedDict
from typing import Any

from launcher.core.digest import digest
from launcher.core.plain_state import as_plain, from_plain
from launcher.core.world import World

Differences = list[tuple[tuple[Any, ...], Any]]  # each value, with the keys that lead to it


def gather_differences(state: dict[str, dict[Any, Any]], world: World) -> list[Differences]:
    """Every rank's, on rank 0. What is alike on all ranks, however large, crosses the network as a digest only."""
    first = world.from_first(lambda: _outline(state))
    return world.gather_on_first([] if world.is_first else _differences_from(first, state))


def differences_among(states: list[dict[str, dict[Any, Any]]]) -> list[Differences]:
    """As `gather_differences`, where one process has every rank's state."""
    first = _outline(states[0])
    return [[], *(_differences_from(first, state) for state in states[1:])]


def apply(differences: Differences, checkpoint: dict[str, Any]) -> None:
    for (*path, last), value in differences:
        holder = checkpoint
        for key in path:
            holder = holder[key]
        holder[last] = value


def _differences_from(first: dict[str, Any], state: dict[str, dict[Any, Any]]) -> Differences:
    own: Differences = []
    for part in ("dataset", "feed"):
        own += _differences(state[part], first[part], (part,))
    for part in ("model", "callbacks", "generators"):
        for name in state[part].keys() & first[part].keys():
            own += _differences(state[part][name], first[part][name], (part, name))
    return own


def _outline(value: Any) -> Any:
    if type(value) in (dict, OrderedDict):
        return {name: _outline(item) for name, item in value.items()}
    return digest(value)


def _differences(value: Any, outline: Any, path: tuple[Any, ...]) -> Differences:
    if type(value) in (dict, OrderedDict) and isinstance(outline, dict) and value.keys() == outline.keys():
        return [each for name in value for each in _differences(value[name], outline[name], (*path, name))]
    return [] if _outline(value) == outline else [(path, from_plain(as_plain(value, path)))]  # on the CPU
