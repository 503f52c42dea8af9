import functools
import gc
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

from tests.contract.warm import REAL_PYTHON, warm_python
from tests.standin import control
from tests.support.cluster import INSTALL_HINT, Cluster

# Torch reads this when collection imports it, before any fixture. On busy cores, more threads are far slower.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["QUICK_IMPORTS"] = "1"  # see support/quick_imports.py
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has it ignored in a background job

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

WARM = (
    *("tests/training/", "tests/plain_loop/", "tests/results/", "tests/occupancy_flow/", "tests/radiance_field/"),
    *("tests/test_language_model.py", "tests/cli/test_commands.py", "tests/cli/test_jobs_runs.py"),
)


def has_slurm():
    path = f"{os.environ['PATH']}:/usr/sbin"
    return all(shutil.which(program, path=path) for program in ("slurmctld", "slurmd", "munged", "sbatch"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("slurm") and not has_slurm():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(INSTALL_HINT)
    if item.get_closest_marker("browser") and not (shutil.which("chromium") and find_spec("playwright")):
        (pytest.fail if item.config.option.markexpr == "browser" else pytest.skip)(
            "install chromium; make test-browser"
        )
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            (pytest.fail if item.config.option.markexpr.startswith("gpu") else pytest.skip)(
                "torch can use no GPU here. For the stand-in: python -m tests.standin pytest ..."
            )
        if item.get_closest_marker("two_gpus") and torch.cuda.device_count() < 2:
            pytest.skip("this needs a second GPU")
    if control.IS_ACTIVE and (mark := item.get_closest_marker("real_gpu")):
        pytest.skip(f"the CUDA stand-in lacks {mark.args[0]}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """On the stand-in, a test fails if any of its processes has used a tensor out of the streams' order."""
    if not control.IS_ACTIVE:
        return (yield)
    gpus = item.funcargs["standin_control"]
    try:
        return (yield)
    finally:
        faults = sorted(set(map(str, gpus.events("race", "early-free"))))
        gpus.clear()
        if faults:
            pytest.fail("\n".join(faults[:20]), pytrace=False)


@pytest.fixture(scope="session", autouse=True)
def standin_control(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STANDIN_LOG", str(folder := tmp_path_factory.mktemp("standin")))
        yield control.Control(folder)


@pytest.fixture(scope="session")
def standin(standin_control):
    """The events on the stand-in's GPUs since the last test, and faults of its network."""
    if not control.IS_ACTIVE:
        pytest.skip("this looks into the CUDA stand-in")
    return standin_control


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test may reach the developer's caches, profiles, trackers or real cluster."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [
            name for name in os.environ if name.startswith(("SLURM", "SBATCH_", "LAUNCHER_", "WANDB_", "MLFLOW_"))
        ]:
            patch.delenv(name)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("WANDB_DATA_DIR", str(tmp_path_factory.mktemp("wandb")))
        empty = tmp_path_factory.mktemp("no-cluster") / "slurm.conf"
        empty.touch()
        patch.setenv("SLURM_CONF", str(empty))
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))  # the checkout need not be installed
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")  # `python` is ours, as after `activate`
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        yield


@pytest.fixture(scope="module", autouse=True)
def warm_where_it_may_be(request, isolated_environment):
    """Those tests are about what is trained, and would spend most of their time on importing torch."""
    with pytest.MonkeyPatch.context() as patch:
        if request.node.nodeid.startswith(WARM) and not control.IS_ACTIVE:
            patch.setattr(sys, "executable", warm_python())
        yield


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Collections, and launcher's searches for loaders, would go through every library that any test has imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def real_python(monkeypatch):
    """For a test among them that is about how a process starts."""
    monkeypatch.setattr(sys, "executable", REAL_PYTHON)


@pytest.fixture
def cli(tmp_path):
    """Runs `python -m launcher ...` in the test's folder."""

    def run(*arguments, check=True, **options):
        command = [sys.executable, "-m", "launcher", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, **{"cwd": tmp_path, **options})
        assert not check or done.returncode == 0, f"exit code {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    return run


@pytest.fixture(scope="session")
def running_cluster():
    with Cluster() as started:
        yield started


@pytest.fixture
def cluster(running_cluster, monkeypatch, real_python):
    """The test cluster, with no jobs and all nodes up. Each test process has one of its own."""
    for name, value in running_cluster.environment.items():
        monkeypatch.setenv(name, value)
    yield running_cluster
    running_cluster.reset()


@pytest.fixture
def orders(tmp_path, monkeypatch):
    """Steers the toy job. It ends the commands that a failed test has left waiting."""
    from tests.support.runs import Orders

    monkeypatch.setenv("TOY_ORDERS", str(tmp_path / "orders"))
    yield Orders(tmp_path / "orders")
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(str(tmp_path) in word for word in child.cmdline()):
                child.kill()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory, isolated_environment):
    """Gives the toy's run on a number of ranks, made once, that nothing has interrupted."""
    import launcher
    from tests.support.runs import TOY

    @functools.cache
    def run_on(ranks):
        folder = tmp_path_factory.mktemp("undisturbed") / "run"
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TOY_ORDERS", raising=False)
            return launcher.submit(TOY, local=True, procs=ranks, run_dir=folder)

    return run_on


@pytest.fixture(autouse=True)
def own_signal_handlers():
    """A Trainer that was interrupted keeps its handlers, since its process is about to leave."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
    handlers = [signal.getsignal(number) for number in numbers]
    yield
    for number, handler in zip(numbers, handlers, strict=True):
        signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
