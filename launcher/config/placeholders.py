"""The names in braces that are replaced in a command's words."""

import re
from collections.abc import Iterable, Mapping, Sequence

BUILT_IN = ("run", "code", "nodes", "node_rank", "ranks", "ranks_per_node", "master_addr", "master_port")
BEST = "{best}"  # the best run of the sweep that --after waits for

_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]+)\}")  # `${name}` belongs to a shell, or to Hydra


def names_in(word: str) -> list[str]:
    return _PLACEHOLDER.findall(word)


def unknown_names(words: Iterable[str], known: Sequence[str]) -> dict[str, str | None]:
    """The bare names in braces that nothing replaces, each with the known one that it is near, if there is one."""
    import difflib

    found: dict[str, str | None] = {}
    for name in (name for word in words for name in names_in(word)):
        if name not in known and re.fullmatch(r"[A-Za-z_][\w.-]*", name):
            parts = [part for part in re.split(r"[_.-]", name.lower()) if part in known]
            found[name] = next(iter(difflib.get_close_matches(name.lower(), known, n=1) or parts), None)
    return found


def fill(word: str, values: Mapping[str, object]) -> str:
    """Replaces the names in `values`, and leaves other braces. It makes one pass, so braces in a value stay too."""
    return _PLACEHOLDER.sub(lambda match: str(values.get(match[1], match[0])), word)
