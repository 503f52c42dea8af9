"""Spreads a job's parameters over the ranks, with FSDP2."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from launcher.config.schema import Config
from launcher.core.torch_internals import is_sharded
from launcher.core.world import World
from launcher.errors import UserError, listed
from launcher.job.job import Job, Output
from launcher.job.model.building import blocks_of
from launcher.job.model.filling import fill
from launcher.job.model.usage import Usage
from launcher.job.step.optimizers import member_names

# Or torch 2.11 would find no tensor in it, and so not gather the job's own parameters for the backward pass.
torch.export.register_dataclass(Output)


class Mesh:
    """Each parameter is cut along its first dimension within a group of ranks. The groups hold copies."""

    def __init__(self, config: Config, world: World) -> None:
        wanted = config.resources.ranks_per_node if config.train.shard_over == "node" else config.train.shard_over
        group = min(wanted or world.size, world.size)
        self._device, self._world, self._may_differ = world.device, world, config.train.unused_parameters
        ranks = torch.arange(world.size, device="cpu").view(-1, group)
        if group == world.size:
            self._mesh = DeviceMesh.from_group(_own_group(ranks, world), world.device.type)
            self._placements: list[Any] = [dtensor.Shard(0)]
        else:
            groups = [_own_group(ranks.T, world), _own_group(ranks, world)]
            self._mesh = DeviceMesh.from_group(groups, world.device.type, ranks, mesh_dim_names=("copy", "shard"))
            self._placements = [dtensor.Replicate(), dtensor.Shard(0)]

    def shard(self, job: Job) -> None:
        """A block gets its values just before it is cut, so that only one is ever whole."""
        if scalars := [name for name, parameter in job.named_parameters() if parameter.ndim == 0]:
            raise UserError(f"FSDP cannot shard a scalar: {listed(scalars)}. Give it the shape (1,).")
        if any(map(nn.parameter.is_lazy, job.parameters())):
            raise UserError("FSDP cannot shard lazy modules. Give them their sizes.")
        blocks = blocks_of(job)
        fill(job, blocks, partial(fully_shard, mesh=self._mesh, reshard_after_forward=True))
        self.usage = Usage(job, blocks, self._world, self._may_differ)
        for module in job.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self._device))

    def empty(self, mark: dict[str, Any]) -> Tensor:
        return dtensor.empty(mark["shape"], dtype=mark["dtype"], device_mesh=self._mesh, placements=self._placements)

    def cut(self, value: Any, like: Any) -> Any:
        """This rank's part of a whole tensor, if `like` is a sharded one of its shape. Else `value` as it is."""
        if not (is_sharded(like) and isinstance(value, Tensor)) or is_sharded(value) or value.shape != like.shape:
            return value
        return dtensor.distribute_tensor(value, self._mesh, self._placements, src_data_rank=None)

    def cut_checkpoint(self, saved: dict[str, Any], job: Job) -> None:
        """Fits one that was saved without sharding."""
        own = job.state_dict()
        averages = [saved["callbacks"][index]["average"] for index in saved["averages"]]
        for weights in (saved["model"], saved["evaluated"], *averages):
            weights.update({key: self.cut(value, own.get(key)) for key, value in weights.items()})
        members = saved["group_members"] or member_names(job, job.parameter_groups())
        for name, group in saved["optimizers"].items():
            for index, state in group["optimizer"]["state"].items():
                state.update({key: self.cut(value, own[members[name][index]]) for key, value in state.items()})


def _own_group(rows: Tensor, world: World) -> Any:
    """Makes a process group of each row of ranks, and returns this rank's.

    Those of `init_device_mesh` would time out after ten minutes on NCCL. A single row it would give the default group,
    where FSDP's collectives could not be told from the job's own.
    """
    return dist.new_subgroups_by_enumeration(rows.tolist(), timeout=world.timeout)[0]
