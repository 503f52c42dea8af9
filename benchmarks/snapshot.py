"""What 100,000 data files beside the code add to the time of a submission.

It times a whole local run of an empty script against the same project without data, with a warm cache.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import ROUNDS, print_table
from launcher.runs.directory import Run

FILES = 100_000
# Small text files, which look the most like config.
LAYOUTS = {
    "none": None,
    "in the script's folder": "{0}.txt",
    "in data/, 1,000 to a folder": "data/{1}/{0}.json",
}


def make_project(folder, layout):
    folder.mkdir()
    (folder / "train.py").write_text("from pathlib import Path\nDATA = Path(__file__).parent / 'data'\n")
    for number in range(FILES if layout else 0):
        path = folder / layout.format(number, number // 1000)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("1")
    return folder


def submit(project, run):
    """The seconds of a whole local run of a script that does nothing, and the files that were copied."""
    command = [sys.executable, "-m", "launcher", "run", "--local", "--run-dir", run, "--", sys.executable, "train.py"]
    start = time.perf_counter()
    subprocess.run(command, cwd=project, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start, len(list(Run(run).code().rglob("[!.]*")))


def main():
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        projects = [make_project(top / str(index), layout) for index, layout in enumerate(LAYOUTS.values())]
        rounds = [[submit(each, top / f"run-{turn}-{each.name}") for each in projects] for turn in range(ROUNDS)]
    rows = []
    for index, layout in enumerate(LAYOUTS):
        seconds = statistics.median(turn[index][0] for turn in rounds)
        more = statistics.median(turn[index][0] - turn[0][0] for turn in rounds)
        rows.append((layout, f"{seconds:.2f}", f"{more:.2f}", rounds[-1][index][1]))
    print_table("snapshot", ("data files", "seconds", "more than with none (target 2)", "files copied"), rows)


if __name__ == "__main__":
    main()
