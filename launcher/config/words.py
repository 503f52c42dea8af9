"""Finds the script among a command's words."""

import os
import re
from collections.abc import Sequence

SHELLS = ("bash", "sh", "dash", "zsh")

LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
_LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch")
_OPTIONS_WITH_A_VALUE = ("-W", "-X", "-o", "--check-hash-based-pycs")


def is_python(word: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", os.path.basename(word)))


def program_index(words: Sequence[str]) -> int:
    """The index of the program, which comes after any `env NAME=value ...`."""
    if os.path.basename(words[0]) != "env":
        return 0
    index = next((index for index, word in enumerate(words) if index and "=" not in word), 0)
    return 0 if words[index].startswith("-") else index


def script_index(words: Sequence[str]) -> int | None:
    """The word that names the file which the command runs. None for `python -m`, `bash -c` or an unknown program."""
    first = program_index(words)
    name = os.path.basename(words[first])
    if name in LAUNCHERS or module_of(words) in _LAUNCHER_MODULES:
        start = first + 1 if name in LAUNCHERS else _first_argument(words) + 2
        for index in range(start, len(words)):
            if words[index] in ("-m", "--module"):
                return None
            if words[index].endswith((".py", ".sh")) and not words[index].startswith("-"):
                return index
        return None
    if is_python(name) or name in SHELLS:
        index = _first_argument(words)
        return index if index < len(words) and not words[index].startswith("-") else None
    return first if os.sep in words[first] else None


def module_of(words: Sequence[str]) -> str | None:
    """The NAME of `python -m NAME`."""
    index = _first_argument(words)
    if is_python(words[program_index(words)]) and index + 1 < len(words) and words[index].endswith("m"):
        return words[index + 1] if words[index].startswith("-") else None
    return None


def first_line_of(path: str | os.PathLike[str]) -> list[str]:
    """The words after a file's `#!`, if it has them."""
    try:
        with open(path, "rb") as file:
            line = file.readline(512)
    except OSError:
        return []
    return [word for word in os.fsdecode(line[2:]).split() if word != "-S"] if line.startswith(b"#!") else []


def _first_argument(words: Sequence[str]) -> int:
    """The index of the first word after an interpreter's own options: its script, or its -c or -m."""
    index = program_index(words) + 1
    ends = r"-|-[a-zA-Z]*c.*|-[a-zA-Z]*m.*" if is_python(words[index - 1]) else r"-|-[a-zA-Z]*[cs][a-zA-Z]*"
    while index < len(words) and words[index].startswith("-"):
        word = words[index]
        if word in _OPTIONS_WITH_A_VALUE or re.fullmatch(r"-[a-z]+o", word):  # as in `bash -euo pipefail`
            index += 1
        elif not word.startswith(("-W", "-X")) and re.fullmatch(ends, word):
            break
        index += 1
    return index
