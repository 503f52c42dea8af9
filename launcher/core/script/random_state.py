"""The state of a rank's random generators."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def get_random_state(generators: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The states of Python, NumPy, torch, the GPUs that this process has used, and the script's `generators`."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": [torch.cuda.get_rng_state(gpu) for gpu in gpus],
        "own": {name: _state_of(generator) for name, generator in (generators or {}).items()},
    }


def set_random_state(state: Mapping[str, Any], generators: Mapping[str, Any] | None = None) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for gpu, gpu_state in enumerate(state["cuda"][: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(gpu_state, gpu)
    for name, generator in (generators or {}).items():
        if name in state["own"]:
            _restore(generator, state["own"][name])


def generators_of(loader: Any) -> dict[str, torch.Generator]:
    found = {}
    for path in ("generator", "sampler.generator", "batch_sampler.generator", "batch_sampler.sampler.generator"):
        each = loader
        for name in path.split("."):
            each = getattr(each, name, None)
        if isinstance(each, torch.Generator):
            found[f"loader.{path}"] = each
    return found


def _state_of(generator: Any) -> Any:
    match generator:
        case np.random.Generator():
            return generator.bit_generator.state
        case random.Random():
            return generator.getstate()
    return generator.get_state()


def _restore(generator: Any, state: Any) -> None:
    match generator:
        case np.random.Generator():
            generator.bit_generator.state = state
        case random.Random():
            generator.setstate(state)
        case _:
            generator.set_state(state)
