"""How long `status` takes, against importing submitit."""

import compileall
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import launcher
from benchmarks.measure import ROUNDS, print_table, ratio

EXAMPLE = Path(__file__).parents[1] / "tests" / "formats" / "run-format-1"  # a run of two attempts


def seconds(folder, *arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main():
    compileall.compile_dir(Path(launcher.__file__).parent, quiet=1)  # as an install does, and has done for submitit
    commands = {
        "import submitit": ("-c", "import submitit"),
        "status of one run (target 3)": ("-m", "launcher", "status", "run-0"),
        "status of 1,000 runs (target 8)": ("-m", "launcher", "status"),
    }
    with tempfile.TemporaryDirectory() as folder:
        for index in range(1000):
            shutil.copytree(
                EXAMPLE, Path(folder) / "runs" / f"run-{index}", ignore=shutil.ignore_patterns("*.pt", "code")
            )
        rounds = [[seconds(folder, *command) for command in commands.values()] for _ in range(ROUNDS)]
    columns = list(zip(*rounds, strict=True))
    rows = [
        (name, f"{statistics.median(times):.3f}", ratio(times, columns[0], digits=1))
        for name, times in zip(commands, columns, strict=True)
    ]
    print_table("status", ("command", "seconds", "ratio"), rows)


if __name__ == "__main__":
    main()
