"""The state of a rank's random generators."""

import _random
import ctypes
import marshal
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from launcher.core import rnn_dropout
from launcher.core.nested import as_plain, from_bytes, from_plain, to_bytes
from launcher.core.registry import State
from launcher.core.torch_internals import extent_of

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random

_MERSENNE_TWISTER_BYTES = 625 * 4
_NO_GPUS: list[torch.Tensor] = []


def get_random_state(generators: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The states of Python, NumPy, torch, the GPUs that this process has used, and the script's `generators`."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": _states_of_gpus(),
        "own": states_of(generators or {}),
    }


def random_state(generators: Callable[[], Mapping[str, Any]]) -> State:
    """For the registry. The loop restores it by itself, once it has drawn what the first attempt drew on its way."""
    none: dict[str, Any] = {}
    readers: dict[str, Callable[[], Any]] = {
        "python": _PythonState().read,
        "numpy": _NumpyState().read,
        "torch": _TorchState().read,
        "cuda": _states_of_gpus,
        "own": lambda: as_plain(states_of(own)) if (own := generators()) else none,
        "cudnn": lambda: rnn_dropout.read_states() or none,
    }
    parts = {name: State(read, is_copy=True) for name, read in readers.items()}
    return State(lambda: get_random_state(generators()) | {"cudnn": rnn_dropout.read_states()}, parts=parts)


# Asking a generator takes far longer than a look at its memory. So each of these is asked only once that has changed,
# and until then gives the same object, which spares the ranks sending it.


class _PythonState:
    def __init__(self) -> None:
        self._generator: Any = random.random.__self__  # type: ignore[attr-defined]
        header = object.__basicsize__
        self._memory = _memory_at(id(self._generator) + header, _random.Random.__basicsize__ - header)
        self._seen = bytearray()
        self._state: Any = None

    def read(self) -> Any:
        if self._seen != self._memory or self._state[2] != self._generator.gauss_next:
            self._seen, self._state = bytearray(self._memory), random.getstate()
        return self._state


class _TorchState:
    def __init__(self) -> None:
        self._memory, self._seen = _memory_at(*extent_of(torch.default_generator)), bytearray()

    def read(self) -> torch.Tensor:
        if self._seen != self._memory:
            self._seen, self._state = bytearray(self._memory), torch.get_rng_state()
        return self._state


class _NumpyState:
    def __init__(self) -> None:
        self._generator: Any = None
        self._memory, self._seen = _memory_at(0, 0), bytearray()
        self._state: Any = None
        self._packed: tuple[Any, bytes] = None, b""

    def packed(self) -> bytes:
        if (state := self.read()) is not self._packed[0]:
            self._packed = state, to_bytes(state)
        return self._packed[1]

    def read(self) -> Any:
        generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if generator is not self._generator:
            size = _MERSENNE_TWISTER_BYTES if isinstance(generator, np.random.MT19937) else 0
            self._generator, self._seen = generator, bytearray()
            self._memory = _memory_at(generator.ctypes.state_address, size)
        # The second of a pair of normal draws is kept aside, and taking it moves nothing else.
        if not self._seen or self._seen != self._memory or self._state["has_gauss"]:
            self._seen, self._state = bytearray(self._memory), as_plain(np.random.get_state(legacy=False))
        return self._state


def _memory_at(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


_NUMPY = _NumpyState()


def pack_global() -> tuple[bytes, bytes, bytes]:
    """The CPU's global generators, in a form that is quick to compare and to send."""
    return marshal.dumps(random.getstate(), 2), _NUMPY.packed(), torch.get_rng_state().numpy().tobytes()


def unpack_global(packed: tuple[bytes, bytes, bytes]) -> None:
    random.setstate(marshal.loads(packed[0]))
    np.random.set_state(from_plain(from_bytes(packed[1])))
    torch.set_rng_state(_as_tensor(packed[2]))


def pack(generator: Generator) -> tuple[str, bytes]:
    match generator:
        case torch.Generator():
            return str(generator.device), generator.get_state().numpy().tobytes()
        case random.Random():
            return "python", marshal.dumps(generator.getstate(), 2)
    return "numpy" if isinstance(generator, np.random.Generator) else "legacy", to_bytes(as_plain(state_of(generator)))


def unpack(generator: Generator, packed: tuple[str, bytes]) -> None:
    is_torch = isinstance(generator, torch.Generator)
    set_state(generator, _as_tensor(packed[1]) if is_torch else from_plain(from_bytes(packed[1])))


def new_generator(packed: tuple[str, bytes]) -> Generator:
    generator: Generator
    match packed[0]:
        case "python":
            generator = random.Random()
        case "legacy":
            generator = np.random.RandomState()
        case "numpy":
            kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
            generator = np.random.Generator(kinds[from_bytes(packed[1])["bit_generator"]]())
        case device:
            generator = torch.Generator(device)
    unpack(generator, packed)
    return generator


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


@contextmanager
def without_drawing(generators: Iterable[Generator] = ()) -> Iterator[None]:
    """Leaves the global generators and these as they were."""
    named = {str(index): generator for index, generator in enumerate(generators)}
    state = get_random_state(named)
    yield
    set_random_state(state, named)


def _states_of_gpus() -> list[torch.Tensor]:
    if not torch.cuda.is_initialized():
        return _NO_GPUS
    return [torch.cuda.get_rng_state(gpu) for gpu in range(torch.cuda.device_count())]


def states_of(generators: Mapping[str, Any]) -> dict[str, Any]:
    return {name: state_of(generator) for name, generator in generators.items()}


def set_random_state(state: Mapping[str, Any], generators: Mapping[str, Any] | None = None) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for gpu, gpu_state in enumerate(state["cuda"][: torch.cuda.device_count()]):
        if "cudnn" in state or not torch.cuda.is_initialized():
            torch.cuda.set_rng_state(gpu_state, gpu)
        if gpu in state.get("cudnn", ()):
            rnn_dropout.restore(gpu, state["cudnn"][gpu])
        if torch.cuda.is_initialized():
            rnn_dropout.sparing(torch.cuda.default_generators[gpu]).set_state(gpu_state)
    for name, generator in (generators or {}).items():
        if name in state["own"]:
            set_state(generator, state["own"][name])


def state_of(generator: Generator) -> Any:
    match generator:
        case np.random.Generator():
            return generator.bit_generator.state
        case random.Random():
            return generator.getstate()
    return generator.get_state()


def set_state(generator: Generator, state: Any) -> None:
    match generator:
        case np.random.Generator():
            generator.bit_generator.state = state
        case random.Random():
            generator.setstate(state)
        case _:
            generator.set_state(state)
