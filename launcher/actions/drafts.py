"""Resolves a command's settings into one config, which the job's own code has yet to check."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from launcher.config.direction import settle_directions
from launcher.config.layers import Flags, resolve, stack
from launcher.config.overrides import Override
from launcher.config.packing import check_pack, share_evenly
from launcher.config.schema import Config
from launcher.config.tree import Origin, Tree
from launcher.runs import protocol
from launcher.runs.finding import RUNS


class Draft(NamedTuple):
    tree: Tree  # knows where each value was written, for errors
    config: Config


def draft(
    base: Tree, overrides: Sequence[Override], flags: Flags, is_new: bool = True, in_sweep: bool = False
) -> Draft:
    tree = stack(base, overrides, flags, is_new, os.environ.get(protocol.CLUSTER))
    settle_directions(tree, is_new)
    config = resolve(tree, RUNS)
    check_pack(config.resources, in_sweep)
    if is_new or ("resources", "gpus") in tree.origins:  # a stored number is a run's share already
        config = config.model_copy(update={"resources": share_evenly(config.resources)})
    return Draft(tree, config)


def draft_from_stored(
    config: Config, source: Path, overrides: Sequence[Override], flags: Flags, in_sweep: bool = False
) -> Draft:
    """A packed run that goes on alone keeps its share."""
    values = config.model_dump(mode="json", exclude=None if in_sweep else {"resources": {"pack", "runs_per_gpu"}})
    return draft(Tree(values, {(): Origin(str(source), Path.cwd())}), overrides, flags, False, in_sweep)
