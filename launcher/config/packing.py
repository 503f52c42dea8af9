"""Turns the GPUs that a packed job asks for into each run's share, which is what a run stores."""

import math

from launcher.config.schema import Resources
from launcher.errors import UserError


def check_pack(resources: Resources, is_in_sweep: bool) -> None:
    if resources.pack > 1 and not is_in_sweep:
        raise UserError("--pack puts several runs of a sweep in one job. Add --sweep, or drop --pack.")
    if resources.pack > 1 and resources.node_counts[-1] > 1:
        raise UserError(f"--pack shares out one node, and a run has --nodes {resources.nodes}. Drop one of the two.")


def share_evenly(resources: Resources) -> Resources:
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
