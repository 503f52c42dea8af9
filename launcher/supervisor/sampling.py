"""Measures what a run's ranks use of this node. The keeper of the node's first rank does so for all, in a thread."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from launcher.runs import protocol
from launcher.runs.directory import Run
from launcher.runs.usage import Gpu, Sample, UsageWriter

MIN_SECONDS, MAX_SECONDS = 2.0, 15.0  # between samples: a tenth of the attempt's age
CPU_SHARE = 0.0015  # of one core, at most, for reading the memory, and as much again for the rest


class Allocated(NamedTuple):
    """What the run has of this node."""

    cpus: int
    memory_bytes: int | None = None
    marks: tuple[str, ...] = ()  # the variables whose values tell the processes that count against that memory


def start_sampling(node: str, node_rank: int, allocated: Allocated) -> None:
    run, attempt = Run(Path(os.environ[protocol.RUN])), int(os.environ[protocol.ATTEMPT])
    threading.Thread(target=lambda: Sampler(run, attempt, node, node_rank, allocated).loop(), daemon=True).start()


class Sampler:
    def __init__(self, run: Run, attempt: int, node: str, node_rank: int, allocated: Allocated) -> None:
        self.run, self.attempt, self.node, self.allocated = run, attempt, node, allocated
        self._identity, self._writer = run.identity(), UsageWriter(run, node_rank)
        self._gpus: Gpus | None = None
        self._start = self._last_time = time.monotonic()
        self._cpu_seconds: float | None = None
        self._memory_bytes, self._memory_cost, self._next_memory = 0, 0.0, 0.0

    def loop(self) -> None:
        time.sleep(MIN_SECONDS / 2)  # a command that is over by then costs nothing
        self._gpus = Gpus(self.run.config_values().get("resources", {}).get("gpus") or 0)
        while self.run.identity() == self._identity:
            before = time.thread_time()
            with suppress(OSError):
                self._sample()
            cost = time.thread_time() - before
            usual = min(max((time.monotonic() - self._start) / 10, MIN_SECONDS), MAX_SECONDS)
            time.sleep(max(usual, (cost - self._memory_cost) / CPU_SHARE))

    def _sample(self) -> None:
        self._memory_cost = 0.0
        keepers, ranks = self._processes()
        now, cpu_seconds = time.monotonic(), sum(map(_cpu_seconds, keepers + ranks))
        seconds, earlier = now - self._last_time, self._cpu_seconds
        self._last_time, self._cpu_seconds = now, cpu_seconds
        if earlier is None or cpu_seconds < earlier:  # the first, or a keeper has left and taken its ranks' time along
            return
        sample = Sample(
            time=round(time.time(), 3),
            seconds=round(seconds, 3),
            attempt=self.attempt,
            node=self.node,
            cpus=round((cpu_seconds - earlier) / seconds, 3),
            memory_bytes=self._memory_of(ranks),
            gpus=self._gpus.read({each.pid for each in ranks}) if self._gpus else [],
            allocated_cpus=self.allocated.cpus,
            allocated_memory_bytes=self.allocated.memory_bytes,
        )
        self._writer.add(sample)

    def _memory_of(self, processes: list[psutil.Process]) -> int:
        """Shared pages count once. The kernel walks every page for that, so a large run is measured less often."""
        if time.monotonic() >= self._next_memory:
            before, self._memory_bytes = time.thread_time(), 0
            for process in processes:
                with suppress(psutil.Error):
                    self._memory_bytes += process.memory_full_info().pss
            self._memory_cost = time.thread_time() - before
            self._next_memory = time.monotonic() + self._memory_cost / CPU_SHARE
        return self._memory_bytes

    def _processes(self) -> tuple[list[psutil.Process], list[psutil.Process]]:
        """This node's keepers of the attempt, which have one parent, and all that is below them."""
        try:
            parent = psutil.Process(os.getppid())
            family = parent.children(recursive=True)  # each comes after its parent
        except psutil.Error:  # the site or a container hides it
            return [psutil.Process()], psutil.Process().children(recursive=True)
        keepers, below, pids = [], [], set()
        own = {protocol.RUN: str(self.run.path), protocol.ATTEMPT: str(self.attempt)}  # standbys have the next
        for process in family:
            with suppress(psutil.Error):
                if (parent_pid := process.ppid()) in pids:
                    below.append(process)
                elif parent_pid == parent.pid and own.items() <= process.environ().items():
                    keepers.append(process)
                else:
                    continue
                pids.add(process.pid)
        return keepers, below


def _cpu_seconds(process: psutil.Process) -> float:
    """With those of its children that have ended, such as the loader workers of past epochs."""
    with suppress(psutil.Error):
        times = process.cpu_times()
        return times.user + times.system + times.children_user + times.children_system
    return 0.0


class Gpus:
    """The GPUs that the run can see, through NVML. Without a driver there are none."""

    def __init__(self, count: int) -> None:
        import pynvml

        self._nvml, self._count = pynvml, count
        self._handles: dict[int, Any] = {}
        self._in_use: set[int] = set()  # those on which one of the run's processes was seen
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            every = ",".join(map(str, range(pynvml.nvmlDeviceGetCount())))
            for index, name in enumerate(os.environ.get("CUDA_VISIBLE_DEVICES", every).replace(",", " ").split()):
                by_number = name.isdecimal()
                find = pynvml.nvmlDeviceGetHandleByIndex if by_number else pynvml.nvmlDeviceGetHandleByUUID
                if handle := self._ask(find, int(name) if by_number else name):
                    self._handles[index] = handle

    def read(self, pids: set[int]) -> list[Gpu]:
        """Those that the run's processes use, and then the first others, up to the number that it has asked for."""
        ask = self._nvml.nvmlDeviceGetComputeRunningProcesses
        users = {index: self._ask(ask, handle) for index, handle in self._handles.items()}
        self._in_use |= {index for index, found in users.items() if pids & {each.pid for each in found or ()}}
        others = [index for index in self._handles if index not in self._in_use]
        chosen = sorted([*self._in_use, *others[: max(0, self._count - len(self._in_use))]])
        return [self._read(index, users[index]) for index in chosen]

    def _read(self, index: int, users: list[Any] | None) -> Gpu:
        nvml, handle = self._nvml, self._handles[index]
        rates = self._ask(nvml.nvmlDeviceGetUtilizationRates, handle)
        memory = self._ask(nvml.nvmlDeviceGetMemoryInfo, handle)
        milliwatts = self._ask(nvml.nvmlDeviceGetPowerUsage, handle)
        return Gpu(
            index,
            load=None if rates is None else rates.gpu / 100,
            memory_bytes=None if memory is None else memory.used,
            total_memory_bytes=None if memory is None else memory.total,
            watts=None if milliwatts is None else round(milliwatts / 1000, 1),
            processes=None if users is None else len(users),
        )

    def _ask(self, function: Callable[[Any], Any], argument: object) -> Any:
        """None for "not supported", "no permission", a lost GPU and the like."""
        try:
            return function(argument)
        except self._nvml.NVMLError:
            return None
