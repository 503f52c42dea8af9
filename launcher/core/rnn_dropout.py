"""cuDNN draws an RNN's dropout from a state of its own on each GPU, which is no part of torch's random state.

torch makes that anew, from a draw, at the first such RNN after the GPU's generator was seeded or given a state.
"""

from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from launcher.core.instances import instances
from launcher.core.torch_internals import dropout_state_behind


def read_states() -> dict[int, Tensor]:
    """By GPU. One whose state is due to be made anew has none."""
    gpus = {each.device.index for rnn in _rnns() if rnn.dropout for each in rnn.parameters() if each.is_cuda}
    states = {}
    for gpu in sorted(gpus):
        generator = torch.cuda.default_generators[gpu]
        before, state = generator.get_state(), _in_use(gpu)
        if not torch.equal(generator.get_state(), before):
            generator.set_state(before)
        elif state is not None:
            states[gpu] = state.cpu()
    return states


def restore(gpu: int, saved: Tensor) -> None:
    """It may draw from the GPU's generator. Another kind of card has a state of another size."""
    if (state := _in_use(gpu)) is not None and state.shape == saved.shape:
        state.copy_(saved)


def sparing(generator: torch.Generator) -> torch.Generator:
    """A second handle on a GPU's generator, through which it is seeded or set with no effect on the RNNs."""
    return generator.graphsafe_get_state()


def _in_use(gpu: int) -> Tensor | None:
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cuda", enabled=False):
        return dropout_state_behind(_probe(gpu).forward(torch.zeros(1, 1, 1, device=torch.device("cuda", gpu)))[0])


@cache
def _probe(gpu: int) -> nn.RNN:
    """Dropout comes between layers, so this is handed the state and leaves it as it is."""
    rnn = nn.RNN(1, 1, device="meta", dtype=torch.float32).to_empty(device=torch.device("cuda", gpu))
    _rnns().discard(rnn)
    rnn.dropout = 0.5
    return rnn


@cache
def _rnns() -> WeakSet[nn.RNNBase]:
    """Those of this process, now and later."""
    found = WeakSet[nn.RNNBase]()

    def note(module: Any, *_: Any) -> None:
        if issubclass(type(module), nn.RNNBase):
            found.add(module)

    if torch.backends.cudnn.is_available():
        nn.modules.module.register_module_parameter_registration_hook(note)
        found.update(instances(nn.RNNBase))
    return found
