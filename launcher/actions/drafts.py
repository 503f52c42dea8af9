"""Resolves a command's settings into one config, which the job's own code has yet to check."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from launcher.config.direction import settle_directions
from launcher.config.layers import Flags, resolve, stack
from launcher.config.overrides import Override
from launcher.config.schema import Config
from launcher.config.tree import Origin, Tree
from launcher.runs import protocol
from launcher.runs.finding import RUNS


class Draft(NamedTuple):
    tree: Tree  # knows where each value was written, for errors
    config: Config


def draft(base: Tree, overrides: Sequence[Override], flags: Flags, is_new: bool = True) -> Draft:
    tree = stack(base, overrides, flags, is_new, os.environ.get(protocol.CLUSTER))
    settle_directions(tree, is_new)
    return Draft(tree, resolve(tree, RUNS))


def draft_from_stored(config: Config, source: Path, overrides: Sequence[Override], flags: Flags) -> Draft:
    base = Tree(config.model_dump(mode="json"), {(): Origin(str(source), Path.cwd())})
    return draft(base, overrides, flags, is_new=False)
