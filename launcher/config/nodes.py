"""A number of nodes, or a range of them such as `2-8`."""

import re
from typing import Any


def node_counts(nodes: int | str) -> range:
    fewest, _, most = str(nodes).partition("-")
    return range(int(fewest), int(most or fewest) + 1)


def read_nodes(value: Any) -> int | str:
    """Checks a value of --nodes. A range stays text, and anything else becomes a number."""
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    text = re.sub(r"\s*[-\N{EN DASH}]\s*", "-", text.strip())
    if not re.fullmatch(r"\+?\d{1,6}(-\d{1,6})?", text) or not (counts := node_counts(text)) or counts[0] == 0:
        raise ValueError(f"{value!r} is not a number of nodes. Write 4, or a range such as 2-8 with the fewest first.")
    return counts[0] if len(counts) == 1 else f"{counts[0]}-{counts[-1]}"
