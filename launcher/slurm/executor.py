"""Writes and submits sbatch scripts, through submitit."""

import io
import math
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any
from unittest.mock import patch

import submitit

from launcher.config.durations import to_seconds
from launcher.config.interpreter import search_path
from launcher.config.schema import Config, Resources, Slurm
from launcher.errors import UserError
from launcher.runs import protocol, redirect
from launcher.slurm import compile_cache
from launcher.slurm.commands import SlurmError, call
from launcher.slurm.setup_lines import watched
from launcher.slurm.submitit_internals import REFUSALS, EditingExecutor

MAX_ARRAY_TASKS = 1000  # SLURM's default MaxArraySize is 1001

_SITE_DEFAULTS = ("account", "partition", "qos", "reservation", "constraint")


class Executor(EditingExecutor):
    """submitit's executor with a site's settings, and without the directives that the site has removed."""

    def __init__(
        self, config: Config, folder: Path, name: str, python: str, launcher_copy: Path | None, runs: int = 1
    ) -> None:
        """A job of several `runs` has one run's tasks, each with the CPUs of all."""
        site, resources = config.slurm, config.resources
        cpus, ranks_per_task = config.cpus_per_rank, config.ranks_per_task
        if match := re.search(r"[%\\\x00-\x1f\x7f]", str(folder)):
            raise UserError(f"SLURM would misread the {match[0]!r} in {str(folder)!r}. Choose a path without it.")
        super().__init__(folder, python=python)
        self._advice = ""
        if runs > 1:
            needs = f"{cpus * resources.ranks_per_node * runs} CPUs and {resources.gpus_for(runs)} GPU(s)"
            self._advice = f"\nA pack of {runs} needs {needs} on one node. If none has that many, lower --pack."
        seconds = to_seconds(site.time)
        fewest_seconds = min(seconds, to_seconds(site.min_time or site.time))
        directives = {
            "partition": site.partition,
            "account": site.account,
            "qos": site.qos,
            "constraint": site.constraint,
            "mem": site.mem,
            "time-min": math.ceil(fewest_seconds / 60) if fewest_seconds < seconds else None,
            "requeue": True,
            "wckey": None,
            **_range_directives(resources, cpus),
            **_gpu_directives(site, resources, ranks_per_task, runs),
            **site.sbatch,
        }
        self._directives = {key: value for key, value in directives.items() if value is not None and value is not False}
        self._removed = tuple(f"#SBATCH --{key}" for key in directives.keys() - self._directives.keys())
        exports = [f"export {key}={shlex.quote(value)}" for key, value in site.env.items()]
        if launcher_copy:  # last, since the site's lines may replace the variable
            exports.append(f'export PYTHONPATH={shlex.quote(str(launcher_copy))}"${{PYTHONPATH:+:$PYTHONPATH}}"')
        self.update_parameters(
            job_name=name,
            nodes=resources.node_counts[0],
            ntasks_per_node=resources.ranks_per_node // ranks_per_task,
            cpus_per_task=cpus * ranks_per_task * runs,
            time=math.ceil(seconds / 60),
            signal_delay_s=max(1, min(site.warning_seconds, int(fewest_seconds / 4))),
            array_parallelism=site.max_parallel,
            setup=[*watched(site.setup), *exports],
            stderr_to_stdout=True,
            use_srun=False,
        )
        # A key that submitit has too must be spelt its way, or the script would hold both.
        self.update_parameters(
            additional_parameters={
                key if key == "open-mode" else key.replace("-", "_"): value for key, value in self._directives.items()
            }
        )

    @classmethod
    def affinity(cls) -> int:
        return 2  # a dry run needs no SLURM

    def submit_all(self, tasks: Sequence[Callable[[], Any]]) -> list[submitit.Job[Any]]:
        """Submits one job, or an array."""
        try:
            with self._environment(), redirect_stderr(io.StringIO()):  # submitit would print the refusal as well
                return [self.submit(tasks[0])] if len(tasks) == 1 else self.submit_array_as_is(tasks)
        except REFUSALS as error:
            raise SlurmError(f"SLURM refused the job, so nothing was queued:\n{error}{self._advice}") from None

    def edit_script(self, text: str) -> str:
        return "\n".join(line for line in text.split("\n") if line.partition("=")[0] not in self._removed)

    @contextmanager
    def _environment(self) -> Iterator[None]:
        """An outer job's variables would override our directives. The site's own must stay."""
        keep = ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS"]
        keep += [f"SBATCH_{key.upper()}" for key in _SITE_DEFAULTS if key not in self._directives]
        kept = {name: os.environ[name] for name in keep if name in os.environ}
        outer = [*protocol.RANK_VARIABLES, "TORCHELASTIC_RUN_ID", redirect.FILES]
        if "SLURM_JOB_ID" in os.environ:
            outer += ["CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"]
        if compile_cache.is_set_by_others():
            outer.append(compile_cache.VARIABLE)
        with submitit.helpers.clean_env(outer), patch.dict(os.environ, kept | search_path()):
            yield


def require_slurm(instead: str) -> None:
    if not shutil.which("sbatch"):
        raise SlurmError(f"sbatch was not found: SLURM is not on this machine. {instead} to run here instead.")


def max_array_tasks() -> int:
    """A site may allow fewer than SLURM's default, or no arrays at all. SLURM refuses a longer array as invalid."""
    try:
        limits = re.findall(r"(?:^MaxArraySize\s+= |max_array_tasks=)(\d+)", call("scontrol", "show", "config"), re.M)
    except SlurmError:  # a dry run needs no SLURM, and sbatch will say what is wrong
        limits = []
    return max(1, min([MAX_ARRAY_TASKS, *map(int, limits)]))


def _range_directives(resources: Resources, cpus: int) -> dict[str, Any]:
    """It asks by the node, and srun splits that up: SLURM 22.05 counts tasks for the fewest nodes, and stops there."""
    if not resources.is_a_range:
        return {}
    return {"nodes": resources.nodes, "ntasks-per-node": None, "cpus-per-task": cpus * resources.ranks_per_node}


def _gpu_directives(site: Slurm, resources: Resources, ranks_per_task: int, runs: int) -> dict[str, str]:
    if not (gpus := resources.gpus_for(runs)):
        return {}
    kind = f"{site.gpu_type}:" if site.gpu_type else ""
    value = {
        "gpus-per-node": f"{kind}{gpus}",
        "gres": f"gpu:{kind}{gpus}",
        "gpus-per-task": f"{kind}{ranks_per_task}",
    }
    is_per_task = site.gpu_request == "gpus-per-task"  # which SLURM refuses unless it knows the number of tasks
    form = "gpus-per-node" if is_per_task and (resources.is_a_range or runs > 1) else site.gpu_request
    return {form: value[form]}
