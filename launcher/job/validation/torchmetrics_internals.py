"""Every use of torchmetrics that has no public way. tests/training/test_internals.py fails when one of them changes.

Nothing here imports torchmetrics, which takes a second: only a job that uses it does.
"""

from typing import Any

import torch


def is_metric(value: Any) -> bool:
    return isinstance(value, torch.nn.Module) and hasattr(value, "_reductions")


def never_sync(metric: Any) -> None:
    """Its own sync needs every rank to call `compute` together, and to have seen a sample."""
    metric.sync_on_compute = metric._to_sync = metric.dist_sync_on_step = False


def merge_states(metric: Any, others: list[dict[str, Any]]) -> None:
    """Adds other ranks' `metric_state`, by the reductions that `add_state` was given."""
    if not others:
        return
    metric._computed = None
    for name, reduce in metric._reductions.items():
        values = [getattr(metric, name), *(state[name] for state in others)]
        if isinstance(values[0], list):
            setattr(metric, name, [item for value in values for item in value])
        elif getattr(reduce, "__name__", None) == "dim_zero_cat":
            setattr(metric, name, reduce(values))
        else:
            setattr(metric, name, reduce(torch.stack(values)) if reduce else torch.stack(values))
