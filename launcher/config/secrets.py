"""Finds keys and tokens, by the names that they are given under, and hides them in what is shown or sent."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

HIDDEN = "[hidden]"

_NOT_A_TOKENIZERS = "".join(f"(?<!{name}[_-])" for name in ("pad", "eos", "bos", "unk", "sep", "cls", "mask", "stop"))
_KEY = r"(?:api[_-]?|(?:access|secret|private|auth|wandb)[_-])key"
_SECRET = rf"(?:\w*_)?(?:{_KEY}|{_NOT_A_TOKENIZERS}token|password|passwd|secret)"
_NAME = re.compile(_SECRET, re.IGNORECASE)
_OPTION = re.compile(rf"-(?:[\w.-]*[.-])?{_SECRET}", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"(://[^/\s:@]*:)(?!\$)([^/\s]+)(?=@)")
# In shell lines. A value that the shell looks up is not stored.
_TYPED = re.compile(
    rf"""(?:\b{_SECRET}=|--[\w-]*?{_SECRET} +|\bwandb login (?:-\S+ )*|\bBearer )["']?(\w[\w-]{{7}}[^\s"';&]*)""",
    re.IGNORECASE,
)
_ISSUED = re.compile(r"\b(?:hf_|ghp_|github_pat_|sk-)(?=[\w-]*[A-Z])[\w-]{30,}")  # as their services spell them
_SHORTEST = 8  # a shorter value, such as 1 or false, would be found everywhere

Key = tuple[str | int, ...]


def without_secrets(text: str, others: Collection[str] = ()) -> str:
    """Hides the secrets of the environment, and `others`."""
    for value in sorted({*_in_environment(), *others}, key=len, reverse=True):
        if len(value) >= _SHORTEST:
            text = text.replace(value, HIDDEN)
    return _PASSWORD_IN_URL.sub(rf"\1{HIDDEN}", text)


def hidden(value: Any, secrets: Collection[str]) -> Any:
    """A config's values without those secrets."""
    return with_texts(value, lambda text: without_secrets(text, secrets))


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Changes all the text within nested dicts and lists."""
    if isinstance(value, dict):
        return {name: with_texts(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def secrets_in(config: Mapping[str, Any]) -> dict[Key, set[str]]:
    """The secrets among a config's values, by the key that holds them."""
    exported, found, previous = _in_environment(), {}, ""
    for key, text in texts_in(config):
        secrets = {secret for secret in exported if secret in text}
        secrets.update(
            _TYPED.findall(text), _ISSUED.findall(text), (each for _, each in _PASSWORD_IN_URL.findall(text))
        )
        is_named = _NAME.fullmatch(str(key[-1])) or (key[:2] == ("command", "words") and _OPTION.fullmatch(previous))
        if is_named and len(text) >= _SHORTEST and text[0] not in "/-<[{$":  # a path, an option, a tokenizer's mark
            secrets.add(text)
        if secrets:
            found[key] = secrets
        previous = text
    return found


def texts_in(value: Any, key: Key = ()) -> Iterator[tuple[Key, str]]:
    """As `leaves`, which is too slow to import for `status`."""
    if isinstance(value, Mapping | list):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from texts_in(item, (*key, name))
    elif isinstance(value, str) and value:
        yield key, value


def _in_environment() -> set[str]:
    named = (os.environ[name] for name in os.environ if _NAME.fullmatch(name))
    return {value for value in named if len(value) >= _SHORTEST and not value.startswith(os.sep)}
