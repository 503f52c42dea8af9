"""Drives each vehicle into a few futures, a waypoint at a time, by choosing its acceleration and steering."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jobs.occupancy_flow.models.rollout.context import mlp
from jobs.occupancy_flow.models.rollout.geometry import Boxes, seen_from, squash, unit
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.scene import STEP_SECONDS

_LANE_METERS = 2.0  # How far off a lane point may be, and still be the one that a vehicle follows.
_ALIGNMENT, _TURN_PREFERENCE, _BIKE_LANE_PENALTY = 6.0, 2.5, 4.0  # Logits.
_LEAST_SPREAD_METERS = 0.08


class Futures(NamedTuple):
    """[B, N, futures, K], and a last axis of 2 for the points."""

    position: Tensor
    step: Tensor  # the displacement since the waypoint before
    yaw: Tensor
    spread: Tensor  # the scales of a logistic error in position, ahead and to the side
    log_share: Tensor  # among the vehicle's futures
    in_sight: Tensor  # the logit of still being tracked


class LaneFinder:
    """Finds the lane under a pose as attention with fixed keys, whose logits are distance and misalignment."""

    def __init__(self, lanes: Tensor, lanes_valid: Tensor) -> None:
        # The squared distance is a small difference of large products, which a GPU's TF32 would ruin.
        lanes = lanes.double() if lanes.is_cuda else lanes
        point, direction, bend, for_bikes = lanes.split([2, 2, 1, 1], -1)
        penalty = point.square().sum(-1, keepdim=True) / (2 * _LANE_METERS**2) + _BIKE_LANE_PENALTY * for_bikes
        penalty = penalty.masked_fill(~lanes_valid[..., None], 1e6)
        keys = [point / _LANE_METERS**2, _ALIGNMENT * direction, _TURN_PREFERENCE * bend.clamp(-1, 1), -penalty]
        self._keys = torch.cat(keys, -1)[:, None]
        self._values = torch.cat([point, direction, bend, bend.abs()], -1)[:, None]

    def __call__(self, position: Tensor, facing: Tensor, preference: Tensor) -> Tensor:
        """[..., 6]: how far the lane is to the left and in all, its direction, and its mean and absolute bend."""
        query = torch.cat([position, facing, preference, torch.ones_like(preference)], -1)
        rows = query.to(self._keys).flatten(1, -2)[:, None]
        with torch.autocast("cpu", enabled=False):  # Autocast leaves the GPU's float64 alone anyway.
            found = F.scaled_dot_product_attention(rows, self._keys, self._values, scale=1.0)
        point, direction, bends = found.float().reshape(query.shape).split(2, -1)
        left, distance = seen_from(point - position, direction)[..., 1:], (point - position).norm(dim=-1, keepdim=True)
        return torch.cat([squash(left), squash(distance), seen_from(direction, facing), bends], -1)


class Driver(nn.Module):
    preference: Tensor

    def __init__(self, context_width: int, width: int, futures: int, task: TaskConfig) -> None:
        super().__init__()
        self.futures, self.seconds = futures, task.steps_per_waypoint * STEP_SECONDS
        self.start = nn.Linear(context_width, futures * width)
        self.clock = nn.Parameter(torch.zeros(task.num_waypoints, width))
        self.norm, self.think = nn.LayerNorm(width), mlp(width + 10, width, width)
        # Its output starts near zero, where every vehicle keeps to its lane at about its present speed.
        self.act = nn.Linear(width, 10)
        nn.init.normal_(self.act.weight, std=0.01)
        nn.init.zeros_(self.act.bias)
        # At a fork, the first future leans left, the second right, and the others keep straight.
        self.register_buffer("preference", torch.tensor([1.0, -1.0, *[0.0] * (futures - 2)]), persistent=False)
        # The straight ones start out apart, from braking to speeding up, or they would all learn the same.
        self.acceleration = nn.Parameter(torch.cat([torch.zeros(2), torch.linspace(-0.5, 0.5, futures - 2)]))

    def forward(self, context: Tensor, vehicles: Boxes, ego: Boxes, lanes: LaneFinder) -> Futures:
        memory = self.start(context).unflatten(-1, (self.futures, -1))
        shape, seconds = memory.shape[:3], self.seconds
        position, yaw = vehicles.position[:, :, None].expand(*shape, 2), vehicles.yaw[..., None].expand(shape)
        speed = seen_from(vehicles.velocity, unit(vehicles.yaw))[..., :1].expand(shape)
        preference, waypoints = self.preference[:, None].expand(*shape, 1), []
        for number, clock in enumerate(self.clock.unbind(), 1):
            with torch.no_grad():
                facing, turned = unit(yaw), (yaw - vehicles.yaw[..., None]).sin()
                lane = lanes(position + facing * (1.5 + 0.7 * seconds * speed[..., None]), facing, preference)
                from_ego = (position - (ego.position + number * seconds * ego.velocity)[:, :, None]).norm(dim=-1)
                state = torch.stack([speed / 10, squash(2 * speed), turned, from_ego / 40], -1)
            memory = memory + self.think(torch.cat([self.norm(memory) + clock, lane, state], -1))
            push, coast, steer, follow, centre, drift, *rest = self.act(memory).float().unbind(-1)

            # Brakes take a share of the speed, so a vehicle can come to rest. Only one that is reversing goes backward.
            next_speed = (speed + seconds * (2 * push + self.acceleration)) * (3 * coast + 4).sigmoid()
            next_speed = torch.maximum(next_speed, speed.clamp(max=0))
            distance = seconds * (speed + next_speed) / 2
            # It turns only as it rolls: by its own choice, with the lane's direction and towards the lane's centre.
            turn = (distance / 3).tanh() * (0.2 * steer + (follow + 0.5) * lane[..., 3] + 0.2 * centre * lane[..., 0])
            step = distance[..., None] * unit(yaw + turn / 2 + 0.1 * drift)
            position, yaw, speed = position + step, yaw + turn, next_speed
            waypoints.append(torch.cat([position, step, torch.stack([yaw, *rest], -1)], -1))

        position, step, yaw, spread, share, in_sight = torch.stack(waypoints, 3).split([2, 2, 1, 2, 1, 1], -1)
        travelled = (position.detach() - vehicles.position[:, :, None, None]).norm(dim=-1, keepdim=True)
        spread = _LEAST_SPREAD_METERS + F.softplus(2 * spread - 1) * (1 + travelled / 15)
        return Futures(
            position, step, yaw[..., 0], spread, (2 * share[..., 0]).log_softmax(2), 2 * in_sight[..., 0] + 1
        )


def futures_loss(futures: Futures, truth: Tensor, valid: Tensor) -> Tensor:
    """[B, N, K]: the negative log-likelihood of each true pose, [B, N, K, 3], or of the vehicle's being lost."""
    error = seen_from(truth[:, :, None, :, :2] - futures.position, unit(futures.yaw)) / futures.spread
    log_density = (-error.abs() - 2 * F.softplus(-error.abs()) - futures.spread.log()).sum(-1)
    misturn = 2 * ((truth[:, :, None, :, 2] - futures.yaw) / 2).sin().abs()
    found = F.logsigmoid(futures.in_sight) + log_density - 2 * misturn
    lost = F.logsigmoid(-futures.in_sight)
    return -(futures.log_share + torch.where(valid[:, :, None], found, lost)).logsumexp(2)
