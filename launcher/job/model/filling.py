"""For a job with `init_weights`: makes its parameters without memory, and fills them one block at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode

from launcher.errors import UserError, listed
from launcher.job.job import has_hook

aten = torch.ops.aten


@dataclass(eq=False)
class _Start:
    """What `__init__` has done last to a tensor."""

    is_blank: bool = False
    values: float | Tensor | None = None  # that it has put in the place of the first ones
    original: "_Start | None" = None  # of a copy


_starts: WeakKeyDictionary[Any, _Start] = WeakKeyDictionary()  # by storage, which `.data` and views share


def _start_of(tensor: Tensor) -> _Start:
    return _starts.setdefault(tensor.untyped_storage(), _Start())


class _NotingStarts(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if type(result) in (Tensor, nn.Parameter) and result.layout is torch.strided:
            operation = func.overloadpacket
            if operation in (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty):
                _starts[result.untyped_storage()] = _Start(is_blank=True)
            elif result.is_meta and (start := _start_after(operation, args, result)):
                _starts[result.untyped_storage()] = start
        return result


def _start_after(operation: Any, args: Any, result: Tensor) -> _Start | None:
    """None for a view, or for a new tensor."""
    if operation is aten._to_copy:
        return _start_of(args[0]) if _is_whole(args[0]) else None
    if operation is aten.clone:
        return _copy_of(args[0])
    if not operation.__name__.endswith("_"):
        return None
    if not _is_whole(result):
        return _Start()
    if operation is aten.copy_:
        return _copy_of(args[1]) if args[1].is_meta else _Start(values=args[1])
    if operation in (aten.zero_, aten.fill_) and not _start_of(result).is_blank:
        return _Start(values=0.0 if operation is aten.zero_ else _real(args[1]))
    return _Start()


def _copy_of(tensor: Tensor) -> _Start:
    return _Start(values=_start_of(tensor).values, original=_start_of(tensor)) if _is_whole(tensor) else _Start()


def _is_whole(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _real(value: Any) -> Any:
    return None if isinstance(value, Tensor) and value.is_meta else value


@contextmanager
def parameters_without_memory() -> Iterator[None]:
    """Buffers are made as usual, since they are small and a module often computes them in `__init__`."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta:
            return None
        empty = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        if getattr(module, name, None) is not None and not _start_of(parameter).is_blank:
            _starts[empty.untyped_storage()] = _Start(values=parameter.detach())
        return empty

    with register_module_parameter_registration_hook(to_meta), _NotingStarts():  # type: ignore[arg-type]
        yield


def fill(job: Any, blocks: Iterable[nn.Module], when_filled: Callable[[nn.Module], object] = id) -> None:
    """What `__init__` has overwritten with given values, as peft does with zeros, or copied, as a teacher, stays so."""
    copies = _copies_in(job)
    for block in (*blocks, job):
        _fill_block(job, block, copies)
        when_filled(block)
    with torch.no_grad():
        for name, original in copies.items():
            job.get_parameter(name).copy_(job.get_parameter(original))


def _copies_in(job: nn.Module) -> dict[str, str]:
    """The names of the parameters that are copies of another of the job's, each with that one's name."""
    empty = {name: each for name, each in job.named_parameters() if each.is_meta}
    names = {(_start_of(each), each.shape): name for name, each in reversed(empty.items())}
    copies = {}
    for name, parameter in empty.items():
        start: _Start | None = _start_of(parameter)
        while start:
            if (original := names.get((start, parameter.shape), name)) != name:
                copies[name] = original
            start = start.original
    return copies


@torch.no_grad()
def _fill_block(job: Any, block: nn.Module, copies: dict[str, str]) -> None:
    if not has_hook(type(job), "init_weights", 1):
        return
    empty = [module for module in block.modules() if any(each.is_meta for each in module.parameters(recurse=False))]
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in empty:
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old.is_meta and old not in made:
                made[old] = nn.Parameter(torch.full_like(old, torch.nan, device="cpu"), old.requires_grad)
            setattr(module, name, made.get(old, old))
    for module in empty:
        job.init_weights(module)
    names = {each: name for name, each in job.named_parameters()} if made else {}
    for old, new in made.items():
        if (values := _start_of(old).values) is not None:
            _put_back(values, new, names.get(new, ""))
    own = [new for new in made.values() if new in names and names[new] not in copies]
    if unfilled := [names[new] for new in own if new.isnan().any()]:
        raise UserError(
            f"init_weights() has not filled {listed(unfilled)}. It must, since __init__ gave them no values."
        )


def _put_back(values: float | Tensor, parameter: nn.Parameter, name: str) -> None:
    given = torch.as_tensor(values, dtype=parameter.dtype).detach()
    is_constant = parameter.numel() > 1 and bool((parameter == parameter.flatten()[0]).all())
    if is_constant and given.numel() == 1 and not (parameter == given).all():
        raise UserError(
            f"__init__ sets {name} to {given.item():g}, and init_weights() to {parameter.flatten()[0].item():g}. "
            "Set it in one of them only."
        )
    parameter.copy_(given)
