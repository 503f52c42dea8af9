"""Streams text files as windows of tokens. A token is a byte, or the mark that ends a text."""

import os
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

END = 256
VOCABULARY = END + 1
IGNORED = -100  # the target of padding

_WINDOWS_PER_PASSAGE = 4


class Passage(NamedTuple):
    """A stretch of a text: of a file, or of bytes in memory."""

    text: Path | bytes
    start: int
    stop: int
    is_last: bool

    def tokens(self) -> list[int]:
        if isinstance(self.text, bytes):
            data = self.text[self.start : self.stop]
        else:
            with self.text.open("rb") as file:
                data = os.pread(file.fileno(), self.stop - self.start, self.start)
        return [*data, END] if self.is_last else [*data]


class PackedText(IterableDataset):
    """Passages are laid end to end and cut into windows, so only an epoch's last window has padding.

    Every token is a target once an epoch. It keeps its position, so a resume reads nothing twice.
    """

    def __init__(self, texts: Sequence[Path | bytes], context: int, shuffle: bool) -> None:
        self.context, self.shuffle = context, shuffle
        self.passages = [passage for text in texts for passage in _passages(text, _WINDOWS_PER_PASSAGE * context)]
        self.epoch = 0
        self._position: tuple[int, list[int]] = (0, [END])  # passages read, and the tokens that are left of them
        self._resumes = False

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position, self._resumes = state["position"], True

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        read, tokens = self._position if self._resumes else (0, [END])
        self._resumes = False
        passages = self.passages.copy()
        if self.shuffle:
            random.Random(self.epoch).shuffle(passages)
        while True:
            while len(tokens) <= self.context and read < len(passages):
                read, tokens = read + 1, tokens + passages[read].tokens()
            if len(tokens) < 2:
                return
            window, tokens = tokens[: self.context + 1], tokens[self.context :]
            self._position = (read, tokens)
            padding = self.context + 1 - len(window)
            yield torch.tensor(window[:-1] + [END] * padding), torch.tensor(window[1:] + [IGNORED] * padding)


def _passages(text: Path | bytes, length: int) -> list[Passage]:
    size = len(text) if isinstance(text, bytes) else text.stat().st_size
    return [Passage(text, start, min(start + length, size), start + length >= size) for start in range(0, size, length)]


def demo_texts() -> tuple[list[bytes], list[bytes]]:
    """The language reference that Python ships for `help()`: paragraphs to train on, and every tenth to validate on."""
    from pydoc_data.topics import topics

    # Topics quote each other, and a paragraph must not be on both sides.
    paragraphs = list(dict.fromkeys(part.strip() for topic in topics.values() for part in topic.split("\n\n")))
    sides: tuple[list[str], list[str]] = ([], [])
    for index, paragraph in enumerate(paragraphs):
        sides[index % 10 == 0].append(paragraph)
    train, val = (["\n\n".join(side).encode()] for side in sides)
    return train, val
