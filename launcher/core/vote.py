"""What each rank asks for after a step. If any rank asks for something, all do it."""

from typing import NamedTuple


class Vote(NamedTuple):
    stop: bool = False
    save: bool = False
