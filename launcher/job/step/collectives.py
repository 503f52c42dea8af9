"""Stops a job whose `forward` talks to other ranks while their shards differ. The backend would abort or hang."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from launcher.core.world import World
from launcher.errors import UserError

# Newer versions of torch have renamed two of these, and pass on the calls of their old names.
_ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_GATHERS = {dist.all_gather: "tensor", _ALL_GATHER: "input_tensor"}
_COLLECTIVES = {*_GATHERS, dist.all_reduce, dist.broadcast, _REDUCE_SCATTER, dist.all_to_all_single}


class UnevenShardsGuard(TorchFunctionMode):
    """It slows every torch call, so it goes around the first forward passes only."""

    def __init__(self, world: World, passes_differ: bool) -> None:
        """With `passes_differ`, some ranks call `forward` more often than others."""
        super().__init__()
        self._world, self._passes_differ = world, passes_differ

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _COLLECTIVES and kwargs.get("group") in (None, dist.group.WORLD):
            if self._passes_differ:
                raise _uneven(func, "the ranks have different numbers of batches")
            if func in _GATHERS:
                own = args[1] if len(args) > 1 else kwargs[_GATHERS[func]]
                if len(set(self._world.gather(own.shape))) > 1:
                    raise _uneven(func, "the ranks' tensors differ in size")
        return func(*args, **kwargs)


def _uneven(collective: Callable[..., Any], problem: str) -> UserError:
    return UserError(
        f"forward calls {collective.__name__}, but {problem}. Set train.even_shards=true, "
        "with a train.batch_size that the number of ranks divides."
    )
