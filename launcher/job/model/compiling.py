"""What torch.compile must know of a job."""

import torch

_CHANGING_PROGRESS = r".*\bprogress(\.step|\.epoch|\[[01]\])$"


def let_progress_vary() -> None:
    """torch takes a module's integers for constants, and would compile again for each step until it gives up.

    They vary from the first pass on, so that a resumed run has the same kernels as one that never stopped.
    """
    config = torch.compiler.config
    if _CHANGING_PROGRESS not in config.dynamic_sources:
        config.dynamic_sources = f"{config.dynamic_sources},{_CHANGING_PROGRESS}"
