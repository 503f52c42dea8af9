"""What each vehicle knows, all of it in its own frame: its past, its neighbours, the lanes, lights and stop signs."""

import torch
from torch import Tensor, nn

from jobs.occupancy_flow.models.rollout.geometry import Boxes, Table, seen_from, squash, take, unit

NEIGHBOURS, NEAR_LANE_POINTS, NEAR_LIGHTS, NEAR_STOP_SIGNS = 10, 24, 6, 2
_FAR = 1e9


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class Pool(nn.Module):
    """Sums up a set of things, [B, N, things, features], as the largest value that any gives to each channel."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.embed = mlp(features, width, width)

    def forward(self, features: list[Tensor], valid: Tensor) -> Tensor:
        return (self.embed(torch.cat(features, -1)).relu() * valid[..., None]).max(2).values


class Nearest:
    """For each vehicle, the `count` valid points that lie nearest to its path of the next seconds."""

    def __init__(self, vehicles: Boxes, points: Tensor, valid: Tensor, count: int) -> None:
        self._facing = unit(vehicles.yaw)[:, :, None]
        offsets = seen_from(points[:, None] - vehicles.position[:, :, None], self._facing)
        ahead, left = offsets.unbind(-1)
        reach = 6 + vehicles.velocity.norm(dim=-1, keepdim=True)
        distance = ((ahead - reach) / reach) ** 2 + (left / 5) ** 2 + _FAR * ~valid[:, None]
        distance, self.rows = distance.topk(count, largest=False)
        self.valid = distance < _FAR
        self.offsets = offsets.take_along_dim(self.rows[..., None], 2)

    def place(self) -> Tensor:
        """[B, N, count, 5]: where they are, and how squarely in the vehicle's lane."""
        in_lane = (-((self.offsets[..., 1:] / 2) ** 2)).exp()
        return torch.cat([squash(self.offsets), (self.offsets / 30).clamp(-3, 3), in_lane], -1)

    def turned(self, vectors: Tensor) -> Tensor:
        return seen_from(take(vectors, self.rows), self._facing)


def own_past(tracks: Tensor, valid: Tensor, boxes: Boxes) -> Tensor:
    """[B, N, 6 T + 9], from tracks [B, N, T, 10]."""
    facing = unit(boxes.yaw)
    velocity = seen_from(boxes.velocity, facing)
    steps = [
        squash(seen_from(tracks[..., :2] - boxes.position[:, :, None], facing[:, :, None])),
        (seen_from(tracks[..., 2:4], facing[:, :, None]) - velocity[:, :, None]).clamp(-4, 4),
        (5 * (tracks[..., 4:5] - boxes.yaw[..., None, None]).sin()).clamp(-2, 2),
        torch.ones_like(tracks[..., :1]),
    ]
    now = [squash(4 * velocity), velocity / 10, boxes.size / 4, boxes.age_seconds[..., None]]
    is_ego = (torch.arange(tracks.shape[1], device=tracks.device) == 0).expand_as(boxes.yaw)
    kinds = torch.stack([boxes.is_vehicle, is_ego], -1)
    return torch.cat([(torch.cat(steps, -1) * valid[..., None]).flatten(2), *now, kinds], -1)


class Context(nn.Module):
    """One vector for each of the chosen vehicles. Each `Pool`'s first number counts the features that it is given."""

    def __init__(self, width: int, steps: int, dropout: float) -> None:
        super().__init__()
        narrow = width // 2
        self.past = mlp(6 * steps + 9, width, width)
        self.neighbours, self.lanes = Pool(19, narrow), Pool(9, narrow)
        self.lights, self.stop_signs = Pool(12, narrow), Pool(5, narrow // 4)
        self.join = mlp(width + 3 * narrow + narrow // 4 + 9, 2 * width, width)
        self.message, self.second_look = nn.Linear(width, narrow // 2), Pool(narrow // 2 + 7, narrow)
        self.update = mlp(width + narrow, width, width)
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)

    def forward(self, agents: Boxes, rows: Tensor, tracks: Table, lanes: Table, lights: Table, signs: Table) -> Tensor:
        vehicles, past = agents.take(rows), own_past(tracks.values, tracks.valid, agents)
        own = self.past(take(past, rows))
        parts = [
            own,
            self._neighbours(vehicles, agents, *tracks),
            self._lanes(vehicles, *lanes),
            self._lights(vehicles, *lights),
            self._stop_signs(vehicles, *signs),
            self._ego(vehicles, agents),
        ]
        x = own + self.join(self.dropout(torch.cat(parts, -1)))
        # What a vehicle has made of its surroundings reaches those behind it, as in a queue at a light.
        near = Nearest(vehicles, vehicles.position, vehicles.is_vehicle, min(NEIGHBOURS, rows.shape[1]))
        messages = [take(self.message(x), near.rows), near.place(), near.turned(unit(vehicles.yaw))]
        heard = self.second_look(messages, near.valid)
        return self.norm(x + self.update(self.dropout(torch.cat([x, heard], -1))))

    def _neighbours(self, vehicles: Boxes, agents: Boxes, tracks: Tensor, valid: Tensor) -> Tensor:
        near = Nearest(vehicles, agents.position, agents.is_seen, NEIGHBOURS)
        velocity, middle = near.turned(agents.velocity), tracks.shape[2] // 2
        closing = velocity - seen_from(vehicles.velocity, unit(vehicles.yaw))[:, :, None]
        change = (agents.velocity - tracks[:, :, middle, 2:4]) * valid[:, :, middle, None]
        kind = torch.cat([agents.size / 4, agents.is_vehicle[..., None], agents.age_seconds[..., None]], -1)
        motion = [velocity / 10, squash(velocity), squash(closing), squash(2 * near.turned(change))]
        features = [near.place(), near.turned(unit(agents.yaw)), *motion, take(kind, near.rows)]
        return self.neighbours(features, near.valid & near.offsets.any(-1))  # not the vehicle itself

    def _lanes(self, vehicles: Boxes, lanes: Tensor, valid: Tensor) -> Tensor:
        near = Nearest(vehicles, lanes[..., :2], valid, NEAR_LANE_POINTS)
        return self.lanes([near.place(), near.turned(lanes[..., 2:4]), take(lanes[..., 4:], near.rows)], near.valid)

    def _lights(self, vehicles: Boxes, lights: Tensor, valid: Tensor) -> Tensor:
        seen = valid.sum(2, keepdim=True)
        mean = lights.sum(2) / seen.clamp(min=1)
        near = Nearest(vehicles, mean[..., :2], valid.any(2), NEAR_LIGHTS)
        states = torch.cat([lights[:, :, -1, 2:], mean[..., 2:], seen / valid.shape[2]], -1)
        return self.lights([near.place(), take(states, near.rows)], near.valid)

    def _stop_signs(self, vehicles: Boxes, signs: Tensor, valid: Tensor) -> Tensor:
        near = Nearest(vehicles, signs, valid, NEAR_STOP_SIGNS)
        return self.stop_signs([near.place()], near.valid)

    @staticmethod
    def _ego(vehicles: Boxes, agents: Boxes) -> Tensor:
        """Where the sensors are and will be, which decides how long a vehicle stays in sight."""
        facing, offset = unit(vehicles.yaw), agents.position[:, :1] - vehicles.position
        ego = [offset / 40, agents.velocity[:, :1] / 10, unit(agents.yaw[:, :1])]
        later = [(offset + seconds * agents.velocity[:, :1]).norm(dim=-1, keepdim=True) / 40 for seconds in (0, 3, 6)]
        return torch.cat([*(seen_from(vector, facing) for vector in ego), *later], -1)
