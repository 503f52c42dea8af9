"""The small parent of one rank.

A rank cannot report its own KILL or segfault, and it cannot end its workers afterwards. Its keeper does both. It also
holds stop signals back until the rank listens, and delivers them past any wrapper that stands between the two.
"""

import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from launcher.errors import UserError
from launcher.runs import protocol
from launcher.runs.directory import Run
from launcher.runs.events import read_events, record_event
from launcher.runs.logs import Tail
from launcher.runs.protocol import (
    ASK_POSITION,
    CLEAN_ENDS,
    DUMP_STACKS,
    EXIT_FAILED,
    LISTENING,
    STOP_SIGNALS,
    STOPPING,
    Aborting,
    Failed,
    RankEvent,
    Signalled,
    StacksRequested,
    Stalled,
    Started,
)
from launcher.runs.usage import usage_folder
from launcher.supervisor import nccl, probes, processes, stacks
from launcher.supervisor.faults import HARDWARE_SIGNALS, OUT_OF_MEMORY
from launcher.supervisor.program import Program
from launcher.supervisor.standby_keeper import StandbyKeeper, first_step_file, read_first_step

_PARENT_DIED = signal.SIGHUP
_AWAITED = {*STOP_SIGNALS, DUMP_STACKS, LISTENING, STOPPING, _PARENT_DIED, signal.SIGCHLD, signal.SIGALRM}


class ParentDied(Exception):
    pass


class Keeper:
    """Starts one rank and records how it ends. Call `hold_signals` first, since it waits for blocked signals."""

    def __init__(self, program: Program, rank: int, node: str) -> None:
        self.program, self.rank, self.node = program, rank, node
        self.run, self.attempt = Run(Path(os.environ[protocol.RUN])), int(os.environ[protocol.ATTEMPT])
        self.events = self.run.rank_file(self.attempt, rank)
        self.received: set[int] = set()
        self.listeners: set[int] = set()  # the processes that have asked for the signals
        self._events_seen = 0  # of the attempt's file
        self._is_standby = False  # of a forked process, which must record nothing before its attempt
        self._note_start()

    def __call__(self, start_threads: Callable[[], None], standby: StandbyKeeper | None = None) -> int:
        """Runs the rank to its end, and returns the exit code for whatever started the keeper."""
        processes.adopt_orphans()
        processes.signal_when_parent_dies(_PARENT_DIED)
        os.environ[protocol.KEEPER] = str(os.getpid())
        os.environ[protocol.KEEPER_EVENTS] = str(self.events)
        self._prepare_probes()
        self.cleaner = _start_cleaner()
        try:
            if (child := self._stand_by(standby) if standby else self._fork_rank()) is None:
                return 0
            start_threads()  # only after the forks
            self._look()
            return self._keep(child)
        except ParentDied:
            return EXIT_FAILED
        finally:
            processes.signal_descendants(os.getpid(), signal.SIGKILL)

    def _note_start(self) -> None:
        self.output = Tail(self.run.rank_log(self.rank), from_end=True)
        self._earlier_oom_kills = processes.out_of_memory_kills()
        self._start_time = time.monotonic()

    def _stand_by(self, standby: StandbyKeeper) -> int | None:
        """The rank's process once the attempt has begun: the standby, or else a fresh one. None if it never does."""
        variables = standby.wait(lambda: read_first_step(self.run, self.attempt - 1, self.rank), self._fork_rank)
        if variables is None:
            return None
        self._note_start()
        os.environ.update(variables)
        self._before_release(standby)
        return standby.release(variables if self.rank == 0 else {}) or self._fork_rank()

    def _before_release(self, standby: StandbyKeeper) -> None:
        pass

    def _prepare_probes(self) -> None:
        stack_file, step_file = stacks.task_file(self.run, self.rank, "txt"), first_step_file(self.run, self.rank)
        os.environ.update({probes.STACK_FILE: str(stack_file), probes.WAITS: f"{usage_folder(self.run)}/waits-"})
        os.environ[probes.FIRST_STEP] = str(step_file)
        with suppress(OSError):  # a full disk is for the rank to report
            for folder in (stack_file.parent, step_file.parent, usage_folder(self.run)):
                folder.mkdir(exist_ok=True)
            stack_file.touch()

    def _keep(self, child: int) -> int:
        while (code := reap(child)) is None:
            self._await_signal(child)
        return self._conclude(code)

    def _conclude(self, code: int) -> int:
        if any(isinstance(event, CLEAN_ENDS) for event in read_events(self.events)):
            return 0  # any other code could end the ranks that are still leaving
        if failure := nccl.explain_abort(code, self.output.read(nccl.OUTPUT_BYTES)):
            self._record_failure(failure.kind, failure.message, failure.hardware)
        else:
            self._record_failure(*self._describe_exit(code), hardware=-code in HARDWARE_SIGNALS)
        return EXIT_FAILED

    def _fork_rank(self, as_standby: Callable[[Sequence[str]], None] | None = None) -> int:
        if child := os.fork():
            return child
        self._is_standby = as_standby is not None
        try:
            processes.signal_when_parent_dies(signal.SIGKILL)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python has set these to be ignored
                signal.signal(number, signal.SIG_DFL)
            command = self._prepare_rank()
            if as_standby:
                as_standby(command)
            os.execvp(command[0], list(command))
        except OSError as error:
            self._record_failure("error", f"Cannot start {self.program.command[0]}: {error.strerror}.")
        except UserError as error:
            self._record_failure("error", str(error))
        finally:
            os._exit(EXIT_FAILED)

    def _prepare_rank(self) -> Sequence[str]:
        """Sets up the process that is about to become the rank, and returns its command."""
        # A wrapper such as `conda run` inherits these, and so outlives a signal to the whole process tree.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, STOP_SIGNALS | {DUMP_STACKS, ASK_POSITION})
        return self.program.command

    def _await_signal(self, child: int) -> None:
        self._handle(signal.sigwaitinfo(_AWAITED), child)

    def _handle(self, info: signal.struct_siginfo, child: int) -> None:
        if info.si_signo == LISTENING:
            self.listeners.add(info.si_pid)
            send(self.received, {info.si_pid})
        elif info.si_signo in STOP_SIGNALS:
            number = signal.Signals(info.si_signo)
            sent = signal.SIGTERM if number == signal.SIGINT else number  # a rank leaves at once on a second INT
            self.received.add(sent)
            self._pass_on(sent, child)
            with suppress(OSError):
                self._record(Signalled(signals=[number.name]))
        elif info.si_signo == DUMP_STACKS:
            self._report_hang()
        elif info.si_signo == signal.SIGALRM:
            self._look()
        elif info.si_signo == _PARENT_DIED:
            raise ParentDied

    def _look(self) -> None:
        """Acts on the supervisor's new events. No signal can carry them, since SLURM may send it to every process."""
        events = []
        with suppress(OSError):
            events = read_events(self.run.attempt_file(self.attempt))
        for event in events[self._events_seen :]:
            self._events_seen += 1
            if isinstance(event, Aborting) and event.is_hang:
                self._report_hang()
            elif isinstance(event, StacksRequested):
                with suppress(OSError):
                    stacks.publish_stacks(self.run, self.rank, stacks.Answer(event.time, self._collect_stacks()))
        ranks = next((event.ranks for event in events if isinstance(event, Started)), 1)
        signal.setitimer(signal.ITIMER_REAL, protocol.keeper_poll_seconds(ranks))

    def _pass_on(self, number: int, child: int) -> None:
        send({number}, self.listeners or {child})

    def _report_hang(self) -> None:
        """Has the ranks that listen say where they are. To any other process, these signals mean something else."""
        pids = self._live_listeners()
        for pid in pids:
            with suppress(OSError):
                self._record(Stalled(rank=self._rank_of(pid), node=self.node))
        send({ASK_POSITION}, pids)
        for pid in pids:
            if processes.is_stopped(pid):
                rank, message = self._rank_of(pid), "The process was stopped by a signal and never continued."
                self._record(Failed(kind="hung", message=message, rank=rank, node=self.node))
            nccl.dump_flight_recorder(pid)
        for pid in pids:
            processes.dump_stacks(pid, processes.DUMP_SECONDS / len(pids))

    def _collect_stacks(self) -> list[stacks.Stack]:
        return stacks.collect_stacks(self.run, self.rank, self.node, self._rank_of)

    def _describe_exit(self, code: int) -> tuple[str, str]:
        """The kind of failure and its message."""
        if (
            code in (-signal.SIGKILL, 128 + signal.SIGKILL)
            and processes.out_of_memory_kills() > self._earlier_oom_kills
        ):
            return "killed", OUT_OF_MEMORY
        if code >= 0:
            return "crashed", f"The process exited with code {code} before the run had ended. See its log."
        hint = " The usual cause is running out of memory." if code == -signal.SIGKILL else ""
        return "killed", f"The process was killed by {signal.Signals(-code).name}.{hint}"

    def _live_listeners(self) -> set[int]:
        return {pid for pid in self.listeners if not processes.has_ended(pid)}

    def _rank_of(self, pid: int) -> int:
        return self.rank

    def _record_failure(self, kind: str, message: str, hardware: bool = False) -> None:
        self._record(Failed(kind=kind, message=message, rank=self.rank, node=self.node, hardware=hardware))

    def _record(self, event: RankEvent) -> None:
        if self._is_standby:
            return
        expected = os.environ.get(protocol.RUN_ID)
        if not expected or expected == self.run.identity():  # otherwise another run has replaced this one
            record_event(self.events, event)


def _start_cleaner() -> int:
    """Forks a process that ends all of the rank's own, should the keeper itself be killed."""
    reader, writer = os.pipe()
    if (cleaner := os.fork()) == 0:
        os.setpgid(0, 0)  # a scheduler may kill the keeper's whole group
        os.close(writer)
        os.read(reader, 1)  # returns once the keeper's end of the pipe is closed
        processes.kill_marked(protocol.KEEPER, os.environ[protocol.KEEPER])
        os._exit(0)
    os.close(reader)
    return cleaner


def send(numbers: set[int], pids: set[int]) -> None:
    for pid in pids:
        for number in numbers:
            with suppress(ProcessLookupError):
                os.kill(pid, number)


def reap(child: int) -> int | None:
    """Collects the children that have ended, adopted ones too. Returns the rank's exit code once it is among them."""
    code = None
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
    return code
