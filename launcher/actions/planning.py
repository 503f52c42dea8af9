"""Turns `submit` into a checked plan. Nothing is written or queued here."""

import json
import os
import re
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.actions.after import After
from launcher.actions.drafts import Draft, draft, share
from launcher.actions.loggers import check_loggers
from launcher.actions.preflight import run_preflight
from launcher.actions.sweeping import earlier_samples, plain, refuse_other_sweep, run_paths
from launcher.config.files import load_config
from launcher.config.interpreter import can_be_imported_from
from launcher.config.layers import Flags
from launcher.config.overrides import Overrides, Sweep, parse_overrides, parse_sweep
from launcher.config.preflight import PreflightReply, PreflightRequest
from launcher.config.scaling import scaled
from launcher.config.schema import Config
from launcher.config.secrets import secrets_in
from launcher.config.section import dotted
from launcher.config.validation import absolute
from launcher.errors import UserError
from launcher.runs.directory import HOME, Run, is_run
from launcher.runs.finding import RUNS
from launcher.runs.sources import Sources, job_sources
from launcher.runs.waits import Wait
from launcher.slurm.batch import warnings_about_request
from launcher.slurm.status import status_of
from launcher.slurm.waiting import look
from launcher.supervisor.claims import refuse_if_live
from launcher.supervisor.status import Status

_NODE_LOCAL = ("/tmp/", "/var/tmp/", "/dev/shm/", "/run/", "/local/", "/scratch/local/")


@dataclass
class PlannedRun:
    run: Run
    config: Config
    samples: int | None = None
    status: Status | None = None  # of a run that exists
    checkpoint: Path | None = None  # to start a new run from
    checkpoint_step: int = 0
    parent: Run | None = None  # whose code a new run shares
    scaling: str | None = None
    trains: bool = True  # an evaluation does not
    wait: Wait | None = None
    has_own_folder: bool = False  # for a new run of a command
    left_out: Sequence[str] = ()  # of that folder

    @property
    def total_steps(self) -> int | None:
        return self.config.train.total_steps(self.samples) if self.trains else None


@dataclass
class Plan:
    folder: Path  # the run's, or the sweep's
    runs: list[PlannedRun]
    code: Sources | None = None  # to snapshot; None keeps the code that the runs have
    notes: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)  # from planning, which `warnings` adds to
    dependency: str | None = None  # for sbatch, from `wait_for`
    earlier: Sequence[Run] = ()  # of the sweep that its runs are added to

    def add_to(self, earlier: Sequence[Run]) -> None:
        """Leaves out the runs that a sweep has already. The others get that sweep's code, to be comparable."""
        if not earlier:
            return
        for run, planned in zip(earlier, self.runs, strict=False):
            refuse_other_sweep(run, planned.run.path, planned.config)
        self.earlier, self.runs = earlier, self.runs[len(earlier) :]
        for planned in self.runs:
            planned.parent = earlier[0]
        then = f"{len(self.runs):,} are added, with its code" if self.runs else "Raise --samples to add more"
        self.notes.append(f"{self.folder.name} has {len(earlier):,} samples already. {then}.")

    def wait_for(self, wait: Wait | None) -> None:
        """Raises if what its runs are to wait for has failed."""
        if wait:
            self.dependency = look(wait, since=time.time()).dependency
            for planned in self.runs:
                planned.wait = wait

    @property
    def is_sweep(self) -> bool:
        return self.runs[0].run.path != self.folder

    @property
    def home(self) -> Path:
        """The folder for what its runs share: the batch script, and the copy of launcher."""
        first = self.runs[0]
        if self.is_sweep:
            return self.folder
        return self.folder / HOME if first.config.command and first.status is None else first.run.home

    @property
    def is_local(self) -> bool:
        return self.runs[0].config.resources.local

    @property
    def warnings(self) -> list[str]:
        found = [*dict.fromkeys(self.cautions)]
        found += [] if self.is_local else warnings_about_request(self.runs[0].config)
        for key in secrets_in(self.runs[0].config.model_dump(mode="json")):
            found.append(f"{dotted(key)} seems to hold a key or token, so only you can open the run directory.")
        if self.is_local and self.runs[0].config.notify.mail:
            found.append("notify.mail is sent by SLURM, so a run on this machine sends none. Use notify.command.")
        if self.is_local and (pack := self.runs[0].config.resources.pack) > (cpus := len(os.sched_getaffinity(0))):
            found.append(f"--pack {pack} is more than this machine's {cpus} CPU(s), so the runs slow each other down.")
        if not can_be_imported_from(self.folder):  # it has been moved there, or is from an earlier release
            found.append("Python cannot import from a path with a colon, so an upgrade of launcher reaches this run.")
        if not self.is_local and f"{self.folder}/".startswith(_NODE_LOCAL):
            found.append(
                f"{self.folder} looks node-local, and the nodes must all see it. "
                "If they do not, choose --run-dir on a shared file system."
            )
        return found


def plan_submit(
    config: str | Path | Mapping[str, Any],
    overrides: Overrides,
    flags: Flags,
    run_dir: str | Path | None,
    sweep: Sweep = (),
    after: str | Path | None = None,
    samples: int | None = None,
) -> Plan:
    awaited = After(after)
    base, shared, variants = load_config(config), parse_overrides(overrides), parse_sweep(sweep, samples)
    awaited.fill_in_best([base, *(each.layer for overrides in (shared, *variants) for each in overrides)])
    wait, earlier = awaited.wait, earlier_samples(run_dir, samples)
    folder = earlier[0].path.parent if earlier else new_folder(run_dir, RUNS, _name_of(config))
    drafts = [draft(base, [*shared, *variant], flags, in_sweep=bool(sweep)) for variant in variants]
    refuse_mixed_places(drafts)
    if drafts[0].config.command:
        raise drafts[0].tree.error(("command",), "`submit` takes a job. Start a command with `launcher run`.")
    check_loggers(drafts, code := earlier[0].code() if earlier else None)
    requests = [PreflightRequest(*each, code, awaited=Path(wait.folder) if wait else None) for each in drafts]
    replies = run_preflight(requests)
    plan = Plan(folder, [], None if earlier else code_of(requests, replies))
    for path, request, reply in zip(run_paths(folder, variants, bool(samples)), requests, replies, strict=True):
        resolved, scaling = scaled(with_reply(request.config, reply))
        resolved.check_sizes(reply.samples)
        plan.runs.append(PlannedRun(Run(path), resolved, reply.samples, scaling=scaling))
    plan.add_to(earlier)
    plan.wait_for(wait)
    return plan


def refuse_mixed_places(drafts: Sequence[Draft]) -> None:
    if len({each.config.resources.local for each in drafts}) > 1:
        raise UserError("--sweep resources.local: a sweep runs either here or on SLURM. Submit two.")


def with_reply(config: Config, reply: PreflightReply) -> Config:
    """With what only the preflight can know: the job's params, and this machine's GPUs."""
    resources = config.resources
    if resources.local and resources.gpus is None and resources.procs is None and config.train.device != "cpu":
        resources = share(resources.model_copy(update={"gpus": reply.local_gpus or None}))
    if resources.local and config.train.device != "cpu":
        wanted = resources.gpus_for(resources.pack) or (resources.ranks if config.train.device == "cuda" else 0)
        if wanted > reply.local_gpus:
            raise UserError(
                f"The run needs {wanted} GPU(s), but torch can use {reply.local_gpus} on this machine. "
                "Ask for fewer, use --procs for CPU ranks, or set train.device=cpu."
            )
    return config.model_copy(update={"params": reply.params, "resources": resources})


def code_of(requests: Iterable[PreflightRequest], replies: Sequence[PreflightReply]) -> Sources:
    files, texts = set[Path](), set[str]()
    for request in requests:
        files.update(request.config.named_files())
        texts.add(json.dumps(request.tree.values, default=str))
    for file in files:
        if twin := next((other for other in files if other.name == file.name and other != file), None):
            raise UserError(f"{file} and {twin} have the same name, so a run could not import both. Rename one.")
    sources = dict.fromkeys(source for reply in replies for source in reply.sources)
    return job_sources(sources, replies[-1].editable_modules, " ".join(texts))


def _name_of(config: str | Path | Mapping[str, Any]) -> str:
    if isinstance(config, Mapping):
        return "run"
    name = str(config).removesuffix(".yaml").removesuffix(".yml")
    return Path(name).name if Path(config).is_file() else name


def new_folder(given: str | Path | None, home: Path, name: str) -> Path:
    if given is None:
        # The random end keeps apart runs that are submitted in the same second.
        folder = home.resolve() / f"{plain(name) or 'run'}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    else:
        folder = absolute(given, Path.cwd()).resolve()
    if match := re.search(r"[\x00-\x1f\x7f]", str(folder)):
        raise UserError(
            f"--run-dir: {str(folder)!r} has the control character {match[0]!r} in it. Choose another path."
        )
    if not can_be_imported_from(folder):
        raise UserError(
            f"{folder} has a colon in it, so Python could not import the run's copy of launcher from there. "
            f"Choose a --run-dir without one{'' if given else f', or make {home} a link to such a folder'}."
        )
    if is_run(folder):
        refuse_if_live(status := status_of(Run(folder)))
        if not status.can_resume:
            raise UserError(f"{folder} holds a run already, which has {status.state}. Choose another --run-dir.")
        raise UserError(
            f"{folder} holds a run already. Continue it with `launcher resume`, or choose another --run-dir."
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"--run-dir: {folder} exists and is not an empty folder. Choose another path.")
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"Cannot create {folder}: {existing} is not a writable folder. Choose another --run-dir.")
    return folder
