"""Keeps keys and tokens out of the run directory, which people share and copy."""

import os
import re
from collections.abc import Iterator
from itertools import pairwise

from launcher.config.schema import Config
from launcher.config.section import Key, leaves

HIDDEN = "[hidden]"

_NOT_A_TOKENIZERS = "".join(f"(?<!{name}[_-])" for name in ("pad", "eos", "bos", "unk", "sep", "cls", "mask", "stop"))
_SECRET = rf"(?:\w*_)?(?:api[_-]?key|access[_-]key|secret[_-]key|{_NOT_A_TOKENIZERS}token|password|secret)"
_NAME = re.compile(_SECRET, re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"(://[^/\s:@]*:)(?!\$)[^/\s]+(?=@)")
# In shell lines. A value that the shell looks up is not stored.
_TYPED = re.compile(rf"""(?:\b{_SECRET}=|\bwandb login (?:-\S+ )*|\bBearer )["']?\w[\w-]{{7}}""", re.IGNORECASE)
_SHORTEST = 8  # a shorter value, such as 1 or false, would be found everywhere


def without_secrets(text: str) -> str:
    for value in sorted(_secret_values(), key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    return _PASSWORD_IN_URL.sub(rf"\1{HIDDEN}", text)


def keys_with_secrets(config: Config) -> Iterator[Key]:
    """The keys that seem to hold a secret, among those for loggers, notify, the batch script and the command."""
    sections = config.model_dump(mode="json", include={"loggers", "notify", "slurm", "command"})
    secrets = _secret_values()
    words = config.command.words if config.command else []
    for index, (option, value) in enumerate(pairwise(words), 1):
        if option.startswith("-") and _TYPED.search(f"{option}={value}") and "=" not in option + value:
            yield "command", "words", index
    for key, value in leaves(sections):
        if isinstance(value, str) and value and not value.startswith(os.sep):
            is_named = _NAME.fullmatch(str(key[-1])) and len(value) >= _SHORTEST
            is_typed = _TYPED.search(value) or _PASSWORD_IN_URL.search(value)
            if is_named or is_typed or any(secret in value for secret in secrets):
                yield key


def _secret_values() -> set[str]:
    return {value for name, value in os.environ.items() if _NAME.fullmatch(name) and len(value) >= _SHORTEST}
