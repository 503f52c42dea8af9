"""The three numbers that a step's ranks add up: their votes, their weights and their losses.

On a GPU they stay on the device, since reading them makes the host wait. On a CPU plain numbers cost less.
"""

from functools import lru_cache

import torch
from torch import Tensor

from launcher.core.vote import Vote

Numbers = Tensor | list[float]

_STOP, _SAVE = 4.0, 1.0  # only rank 0 votes to save, so a sum tells the two apart


def vote_as_number(vote: Vote) -> float:
    return vote.stop * _STOP + vote.save * _SAVE


def vote_in(summed: float) -> Vote:
    return Vote(summed > _STOP - _SAVE, summed > _SAVE / 2)


def joined(votes: float, weight: float, loss: Tensor | float, device: torch.device) -> Numbers:
    if not isinstance(loss, Tensor):
        return [votes, weight, loss]
    return torch.cat((_sent_to(device, votes, weight), loss.float()))


def on_host(numbers: Numbers) -> list[float]:
    return numbers.tolist() if isinstance(numbers, Tensor) else numbers


def as_tensor(numbers: Numbers) -> Tensor:
    return numbers if isinstance(numbers, Tensor) else torch.tensor(numbers, dtype=torch.float32, device="cpu")


@lru_cache(16)
def _sent_to(device: torch.device, *numbers: float) -> Tensor:
    tensor = as_tensor(list(numbers))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
