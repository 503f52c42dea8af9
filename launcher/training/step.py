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
from launcher.training.dynamic_batch import DynamicBatchSize
from launcher.training.job import Job, Output
from launcher.training.losses import total_loss
from launcher.training.optimizers import Group
from launcher.training.parallel import Parallel
from launcher.training.precision import autocast
from launcher.training.seeding import Use, mix, seed_all
from launcher.training.tally import Tally, as_number
from launcher.training.world import World

Vote = Callable[[], tuple[bool, bool]]  # whether this rank wants to stop, and whether to save


class Verdict(NamedTuple):
    """What all ranks agree on after a step."""

    stop: bool = False
    save: bool = False
    skipped: bool = False  # the loss or a gradient was not finite
    loss_is_finite: bool = True


class Stepper:
    def __init__(
        self, job: Job, groups: Mapping[str, Group], train: Train, world: World, micro_batches: list[range]
    ) -> None:
        self.groups, self.train, self.world, self.micro_batches = list(groups.values()), train, world, micro_batches
        self.device = device = world.device
        self.values, self.counts = Tally(finite_only=True), Tally()
        self.scaler = torch.amp.GradScaler(device.type) if train.precision == "fp16" else None
        self.controllers = [module for module in job.modules() if isinstance(module, DynamicBatchSize)]
        self.last_losses: list[Mapping[str, Tensor]] = []
        self._forward: Callable[[Any], Any] = torch.compile(job) if train.compile else job
        self._autocast = autocast(train, device)
        self._parameters = list(job.parameters())
        self._updated = [parameter for group in self.groups for parameter in group.parameters]
        self._norm_layers = [module for module in job.modules() if getattr(module, "track_running_stats", False)]
        self._one, self._bad = torch.ones((), device=device), torch.zeros((), device=device)
        self._late = (
            _LateReader() if device.type == "cuda" and all(group.can_skip_on_device for group in self.groups) else None
        )
        self._votes = [[torch.tensor([stop, save], device=device) for save in (0.0, 1.0)] for stop in (0.0, 1.0)]
        self._parallel = Parallel(job, self._forward, device, train.unused_parameters) if world.size > 1 else None

    def __call__(self, step: int, batches: Iterator[Any], vote: Vote) -> Verdict:
        """Trains on `step`, counted from 0."""
        statistics = [buffer for layer in self._norm_layers for buffer in layer.buffers(recurse=False)]
        before = [torch.cat([buffer.reshape(-1).double() for buffer in statistics])] if statistics else []
        loss, ballot = self._accumulate(step, batches, vote)
        self._check_gradients(loss)
        if before:  # a bad batch has also spoilt BatchNorm's running statistics
            _restore_if(self._bad, statistics, before[0])
        if self._late:
            skipped = False
            for group in self.groups:
                vars(group.optimizer).update(found_inf=self._bad, grad_scale=None)
        else:
            skipped = self._bad.item() > 0
        for group in self.groups:
            if not skipped:
                group.update(step)
            group.advance(step + 1)
        if self.scaler:
            self.scaler.update()
        if self._late:
            votes = self._votes[0][0] if ballot is None else ballot
            stop, save, bad, mean_loss = self._late.swap(torch.cat((votes, self._bad.view(1), loss)))
            return Verdict(*(vote() if ballot is None else (stop > 0, save > 0)), bad > 0, math.isfinite(mean_loss))
        stop, save = vote() if ballot is None else ballot.tolist()
        return Verdict(stop > 0, save > 0, skipped, not skipped or math.isfinite(loss.item()))

    def _accumulate(self, step: int, batches: Iterator[Any], vote: Vote) -> tuple[Tensor, Tensor | None]:
        """Leaves the global batch's gradients in the parameters. Returns its loss and the votes, alike on all ranks."""
        for parameter in self._parameters:
            parameter.grad = None
        parallel, counts = self._parallel, []
        self.last_losses.clear()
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
            self.last_losses.append(output.losses)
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
        checked = [g._values() if g.is_sparse else torch.view_as_real(g) if g.is_complex() else g for g in gradients]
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


def _restore_if(condition: Tensor, buffers: list[Tensor], before: Tensor) -> None:
    now = torch.cat([buffer.reshape(-1).double() for buffer in buffers])
    kept = torch.where(condition > 0, before, now).split([buffer.numel() for buffer in buffers])
    torch._foreach_copy_(buffers, [part.view_as(buffer) for part, buffer in zip(kept, buffers, strict=True)])


class _LateReader:
    """Reads a step's few numbers from the GPU one step late, so that its queue of work never runs dry."""

    def __init__(self) -> None:
        self._previous: tuple[Tensor, torch.cuda.Event] | None = None

    def swap(self, numbers: Tensor) -> list[float]:
        copy, copied = numbers.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()
        previous, self._previous = self._previous, (copy, copied)
        if previous is None:
            return [0.0] * len(numbers)
        previous[1].synchronize()
        return previous[0].tolist()
