"""One optimizer step: forward and backward over its micro-batches, the ranks' vote, and the update."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.config.schema import Train
from launcher.errors import UserError
from launcher.session.world import World
from launcher.training.dynamic_batch import DynamicBatchSize
from launcher.training.job import Job, Output
from launcher.training.losses import total_loss
from launcher.training.optimizers import Group
from launcher.training.parallel import Parallel
from launcher.training.precision import autocast
from launcher.training.seeding import Use, mix, seed_all
from launcher.training.tally import Tally, as_number

Vote = Callable[[], tuple[bool, bool]]  # whether this rank wants to stop, and whether to save


class Verdict(NamedTuple):
    """What all ranks agree on after a step."""

    stop: bool = False
    save: bool = False
    health: "Health | None" = None


class Health(NamedTuple):
    step: int  # counted from 1
    skipped: bool  # the loss or a gradient was not finite
    loss_is_finite: bool
    losses: list[Mapping[str, Tensor]]  # this rank's terms, of each micro-batch


class Stepper:
    def __init__(
        self, job: Job, groups: Mapping[str, Group], train: Train, world: World, micro_batches: list[range]
    ) -> None:
        self.groups, self.train, self.world, self.micro_batches = list(groups.values()), train, world, micro_batches
        self.device = device = world.device
        self.values, self.counts = Tally(finite_only=True), Tally()
        self.scaler = torch.amp.GradScaler(device.type) if train.precision == "fp16" else None
        self.controllers = [module for module in job.modules() if isinstance(module, DynamicBatchSize)]
        self.before_update: Callable[[], None] = lambda: None
        self._losses: list[Mapping[str, Tensor]] = []
        self._forward: Callable[[Any], Any] = torch.compile(job) if train.compile else job
        self._autocast = autocast(train, device)
        self._parameters = list(job.parameters())
        self._updated = [parameter for group in self.groups for parameter in group.parameters]
        self._norm_layers = [module for module in job.modules() if getattr(module, "track_running_stats", False)]
        self._one, self._bad = torch.ones((), device=device), torch.zeros((), device=device)
        self._late = (
            _LateReader() if _runs_ahead(device) and all(group.can_skip_on_device for group in self.groups) else None
        )
        self._votes = [[torch.tensor([stop, save], device=device) for save in (0.0, 1.0)] for stop in (0.0, 1.0)]
        self._parallel = Parallel(job, self._forward, device, train.unused_parameters) if world.size > 1 else None

    def __call__(self, step: int, batches: Iterator[Any], vote: Vote) -> Verdict:
        """Trains on `step`, counted from 0."""
        statistics = [buffer for layer in self._norm_layers for buffer in layer.buffers(recurse=False)]
        restore_if = _snapshot(statistics) if statistics else None
        loss, ballot = self._accumulate(step, batches, vote)
        self._check_gradients(loss)
        if restore_if:  # a bad batch has also spoilt BatchNorm's running statistics
            restore_if(self._bad > 0)
        self.before_update()
        skipped = self._late is None and self._bad.item() > 0
        for group in self.groups:
            if self._late:
                vars(group.optimizer).update(found_inf=self._bad, grad_scale=None)
            group.update(step, skipped)
        if self.scaler:
            self.scaler.update()
        if self._late:
            numbers = torch.cat((self._votes[0][0] if ballot is None else ballot, self._bad.view(1), loss))
            verdict = self._late.swap(numbers, step + 1, self._losses)
            return verdict if ballot is not None else Verdict(*vote(), verdict.health)
        stop, save = vote() if ballot is None else ballot.tolist()
        return Verdict(
            stop > 0, save > 0, Health(step + 1, skipped, not skipped or math.isfinite(loss.item()), self._losses)
        )

    def catch_up(self) -> Health | None:
        """The health of the latest step, if its verdict is still on the way."""
        return self._late.take().health if self._late else None

    def _accumulate(self, step: int, batches: Iterator[Any], vote: Vote) -> tuple[Tensor, Tensor | None]:
        """Leaves the global batch's gradients in the parameters. Returns its loss and the votes, alike on all ranks."""
        for parameter in self._parameters:
            parameter.grad = None
        parallel, counts = self._parallel, []
        self._losses = []
        total: Any = None
        agreed = None
        for piece in self.micro_batches:
            batch = next(batches)
            syncs = piece is self.micro_batches[-1]
            seed_all(mix(self.train.seed, Use.FORWARD, step, piece.start), self.device)
            with parallel.no_sync() if parallel and not syncs else nullcontext():
                output, loss = self._forward_pass(batch)
                detached = loss.detach()
                total = detached if total is None else total + detached
                weight = len(piece) * self.world.size / self.train.batch_size  # DDP divides by the number of ranks
                loss = loss if weight == 1 else loss * weight
                loss = self.scaler.scale(loss) if self.scaler else loss
                if parallel and syncs:
                    stop, save = vote()
                    agreed = parallel.backward(loss, torch.cat((self._votes[stop][save], total.reshape(1).float())))
                else:
                    loss.backward()
            self.values.add({**output.losses, **output.metrics, "loss": detached}, len(piece))
            self._losses.append(output.losses)
            if output.counts:
                counts.append(output.counts)
                self.counts.add(output.counts, 1)
        if self.controllers:
            self._resize(counts)
        return (total.reshape(1).float(), None) if agreed is None else (agreed[2:], agreed[:2])

    def _forward_pass(self, batch: Any) -> tuple[Output, Tensor]:
        with self._autocast:
            if self._parallel:
                output, loss = self._parallel.forward(batch)
            else:
                loss = total_loss(output := self._forward(batch))
        if loss is None or not loss.requires_grad:
            raise UserError("forward returned no loss that depends on the parameters. Put one in Output(losses=...).")
        return output, loss

    def _check_gradients(self, loss: Tensor) -> None:
        """Unscales and clips them, and sets `_bad` unless they and the loss are all finite."""
        if self.scaler:
            for group in self.groups:
                self.scaler.unscale_(group.optimizer)
        gradients = [gradient for parameter in self._updated if (gradient := parameter.grad) is not None]
        checked = [g if g.dtype is torch.float32 and not g.is_sparse else _checkable(g) for g in gradients]
        # GradScaler's own check: one kernel for all tensors, with the answer left on the device.
        torch._amp_foreach_non_finite_check_and_unscale_([loss, *checked], self._bad.zero_(), self._one)
        if self.train.clip_grad_norm:
            self.values.add({"grad_norm": nn.utils.clip_grad_norm_(self._updated, self.train.clip_grad_norm)}, 1)

    def _resize(self, reports: list[Mapping[str, Any]]) -> None:
        names = sorted({name for report in reports for name in report})
        totals = [sum(as_number(name, report.get(name, 0)) for report in reports) for name in names]
        if self.world.size > 1 and names:
            shared = torch.tensor(totals, dtype=torch.float64, device=self.device)
            dist.all_reduce(shared)
            totals = shared.tolist()
        for controller in self.controllers:
            controller.update(dict(zip(names, totals, strict=True)))


def _checkable(gradient: Tensor) -> Tensor:
    """On CUDA, the check takes only dense, real tensors that are not bfloat16."""
    values = gradient._values() if gradient.is_sparse else gradient
    return (
        values.abs().sum(dtype=torch.float64).float()
        if values.is_complex() or values.dtype is torch.bfloat16
        else values
    )


def _snapshot(buffers: list[Tensor]) -> Callable[[Tensor], None]:
    """Returns a function that puts today's values back if a condition on the device holds."""
    by_type = [[each for each in buffers if each.dtype is dtype] for dtype in {buffer.dtype for buffer in buffers}]

    def flat(group: list[Tensor]) -> Tensor:
        return torch.cat([buffer.reshape(-1) for buffer in group])

    def restore_if(condition: Tensor) -> None:
        for group, old in zip(by_type, before, strict=True):
            kept = torch.where(condition, old, flat(group)).split([buffer.numel() for buffer in group])
            torch._foreach_copy_(group, [part.view_as(buffer) for part, buffer in zip(kept, group, strict=True)])

    before = [flat(group) for group in by_type]
    return restore_if


def _runs_ahead(device: torch.device) -> bool:
    return device.type == "cuda"


class _LateReader:
    """Reads a step's few numbers from the GPU one step late, so that its queue of work never runs dry."""

    def __init__(self) -> None:
        self._waiting: tuple[Tensor, torch.cuda.Event, int, list[Mapping[str, Tensor]]] | None = None

    def swap(self, numbers: Tensor, step: int, losses: list[Mapping[str, Tensor]]) -> Verdict:
        """Sends for this step's numbers, and returns the verdict of the one before."""
        copy, copied = numbers.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()
        verdict = self.take()
        self._waiting = (copy, copied, step, losses)
        return verdict

    def take(self) -> Verdict:
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            return Verdict()
        numbers, copied, step, losses = waiting
        copied.synchronize()
        stop, save, bad, loss = numbers.tolist()
        return Verdict(stop > 0, save > 0, Health(step, bad > 0, math.isfinite(loss), losses))
