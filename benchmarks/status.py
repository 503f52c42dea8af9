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
from benchmarks.measure import print_table

ROUNDS = 15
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
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    rows = [
        (name, f"{median:.3f}", f"{median / medians[0]:.1f}") for name, median in zip(commands, medians, strict=True)
    ]
    print_table("status", ("command", "seconds", "ratio"), rows)


if __name__ == "__main__":
    main()
