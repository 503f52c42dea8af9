"""Which blocks and parameters each rank uses under FSDP, whose collectives would mix up different ones unseen."""

import zlib
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.core.nested import tensors_in
from launcher.core.torch_internals import is_sharded
from launcher.core.world import World
from launcher.errors import UserError, listed

_OTHER_BLOCKS = (
    "The ranks have used different blocks of the job, which FSDP gathers and reduces together: on this one, {}. "
    "Leave the parts that only some samples use out of blocks(), and set train.unused_parameters=true."
)
_OTHER_PARAMETERS = (
    "The ranks' losses depend on different parameters: on this one, not on {}. "
    "Under FSDP that needs train.unused_parameters=true, and torch 2.13."
)


class Usage:
    """The ranks compare what they have used on their hosts, so none waits for its GPU."""

    def __init__(self, job: Any, blocks: list[nn.Module], world: World, may_differ: bool) -> None:
        """If the parameters in use `may_differ`, so may the blocks. Those are then compared before each is gathered."""
        self._job, self._may_differ = job, may_differ
        self._group = dist.new_group(timeout=world.timeout, backend="gloo")
        self._fills_in = may_differ and hasattr(job, "set_reduce_scatter_unused_params")
        if self._fills_in:
            job.set_reduce_scatter_unused_params(True)
        self._names = [name for name, each in job.named_parameters() if each.requires_grad]
        self._passes = 0
        self._gradients: list[tuple[int, str]] = []  # of this step: the pass, and the parameter
        self._ran: list[str] = []  # the blocks, since the last comparison
        self._outputs: list[tuple[str, Any]] = []  # of the blocks in this pass, as autograd's nodes
        self._hooked: set[str] = set()
        for name, module in job.named_modules():
            if module is job or module in blocks:
                module.register_forward_pre_hook(partial(self._hook_parameters, name))
            if module in blocks:
                module.register_forward_pre_hook(partial(self._before_block, name), prepend=True)
                module.register_forward_hook(partial(self._after_block, name))
        job.register_forward_hook(self._after_pass)

    def end_step(self) -> None:
        """Before the update. As on one device, a parameter that no sample has used has no gradient."""
        gradients, self._gradients, self._passes = self._gradients, [], 0
        used = {name for _, name in gradients}
        if not self._fills_in:
            unused = [name for name in self._names if name not in used]
            self._compare(sorted(set(gradients)), _OTHER_PARAMETERS.format(listed(unused) or "others"))
            return
        anywhere = self._largest([name in used for name in self._names])
        for name, is_used in zip(self._names, anywhere, strict=True):
            if not is_used:
                self._job.get_parameter(name).grad = None

    @torch.compiler.disable
    def _hook_parameters(self, path: str, module: nn.Module, arguments: Any) -> None:
        """The gathered ones, which get the gradients, exist from a module's first pass on."""
        if path not in self._hooked:
            self._hooked.add(path)
            for name, parameter in module.named_parameters(path):
                if parameter.requires_grad and not is_sharded(parameter):
                    parameter.register_hook(partial(self._note_gradient, name))

    def _note_gradient(self, name: str, gradient: Tensor) -> None:
        self._gradients.append((self._passes, name))

    @torch.compiler.disable
    def _before_block(self, name: str, module: nn.Module, arguments: Any) -> None:
        self._ran.append(name)
        if self._may_differ:
            self._compare_blocks(f"forward runs {name}")

    @torch.compiler.disable
    def _after_block(self, name: str, module: nn.Module, arguments: Any, output: Any) -> None:
        self._outputs += [(name, each.grad_fn) for each in tensors_in(output).values() if each.grad_fn]

    @torch.compiler.disable
    def _after_pass(self, job: nn.Module, arguments: Any, output: Any) -> None:
        outputs, self._outputs = self._outputs, []
        self._passes += torch.is_grad_enabled()
        reached = _nodes_behind(getattr(output, "losses", {}))
        in_the_loss = {name for name, node in outputs if node in reached}
        left_out = sorted({name for name, _ in outputs} - in_the_loss)
        what = f"the loss leaves out {listed(left_out)}" if left_out else f"forward ends after {listed(self._ran)}"
        self._ran += ["", *left_out]
        self._compare_blocks(what if len(self._ran) > 1 else "forward ends")

    def _compare_blocks(self, what: str) -> None:
        ran, self._ran = self._ran, []
        self._compare(ran, _OTHER_BLOCKS.format(what))

    def _compare(self, value: object, problem: str) -> None:
        own = zlib.crc32(repr(value).encode())
        if self._largest([own, -own]) != [own, -own]:
            raise UserError(problem)

    def _largest(self, numbers: list[Any]) -> list[int]:
        shared = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(shared, dist.ReduceOp.MAX, self._group)
        return shared.tolist()


def _nodes_behind(losses: Any) -> set[Any]:
    waiting: list[Any] = [each.grad_fn for each in tensors_in(losses).values()]
    found: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found
