"""Resolves a command's settings into one config, which the job's own code has yet to check."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from launcher.config.direction import settle_directions
from launcher.config.layers import Flags, resolve, stack
from launcher.config.overrides import Override
from launcher.config.schema import Config, Resources
from launcher.config.tree import Origin, Tree
from launcher.errors import UserError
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
    resources = config.resources
    if resources.pack > 1 and not in_sweep:
        raise UserError("--pack puts several runs of a sweep in one job. Add --sweep, or drop --pack.")
    if resources.pack > 1 and resources.node_counts[-1] > 1:
        raise UserError(f"--pack shares out one node, and a run has --nodes {resources.nodes}. Drop one of the two.")
    if is_new or ("resources", "gpus") in tree.origins:  # a stored number is a run's share already
        config = config.model_copy(update={"resources": _share_evenly(resources)})
    return Draft(tree, config)


def draft_from_stored(
    config: Config, source: Path, overrides: Sequence[Override], flags: Flags, in_sweep: bool = False
) -> Draft:
    """A packed run that goes on alone keeps its share."""
    values = config.model_dump(mode="json", exclude=None if in_sweep else {"resources": {"pack", "runs_per_gpu"}})
    return draft(Tree(values, {(): Origin(str(source), Path.cwd())}), overrides, flags, False, in_sweep)


def _share_evenly(resources: Resources) -> Resources:
    gpus, pack = resources.gpus or 0, resources.pack
    if gpus % pack and pack % gpus:
        fits = [each for each in range(2, max(gpus, pack) + gpus + 1) if gpus % each == 0 or each % gpus == 0]
        nearest = sorted(sorted(fits, key=lambda each: abs(each - pack))[:2])
        raise UserError(
            f"--pack {pack} does not fit --gpus {gpus}: each run needs as many GPUs as the others, or each GPU as many "
            f"runs. Use --pack {nearest[0]} or {nearest[1]}, or --gpus {pack}."
        )
    return share(resources)


def share(resources: Resources) -> Resources:
    """`resources.gpus` is the whole job's, and comes back as one run's."""
    gpus, pack = resources.gpus, resources.pack
    shares = {"gpus": gpus and max(1, gpus // pack), "runs_per_gpu": math.ceil(pack / gpus) if gpus else 1}
    return resources.model_copy(update=shares)
