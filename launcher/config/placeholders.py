"""The names in braces that are replaced in a command's words."""

import re
from collections.abc import Mapping

BUILT_IN = ("run", "code", "nodes", "node_rank", "ranks", "ranks_per_node", "master_addr", "master_port")
BEST = "{best}"  # the best run of the sweep that --after waits for

_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]+)\}")  # `${name}` belongs to a shell, or to Hydra


def names_in(word: str) -> list[str]:
    return _PLACEHOLDER.findall(word)


def fill(word: str, values: Mapping[str, object]) -> str:
    """Replaces the names in `values`, and leaves other braces. It makes one pass, so braces in a value stay too."""
    return _PLACEHOLDER.sub(lambda match: str(values.get(match[1], match[0])), word)
