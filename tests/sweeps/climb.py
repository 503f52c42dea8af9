"""A script with no Session: `climb.py RUN SCORE [GATE]` logs that score at each of 9 steps, and saves when told to.

It leaves its supervisor the time for each decision, as a real step would. With a GATE, step 2 waits for that file.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

run, score, gate = Path(sys.argv[1]), float(sys.argv[2]), Path(sys.argv[3] if len(sys.argv) > 3 else "/")
saved, comparisons, notices = run / "saved", run / ".launcher/events/comparisons.jsonl", []
signal.signal(signal.SIGTERM, lambda *_: notices.append(True))
share = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "SLURM_CPUS_PER_TASK", "SLURM_JOB_ID")}
(run / "share.json").write_text(json.dumps(share))


def has_passed(step):
    lines = comparisons.read_text().split("\n")[:-1] if comparisons.exists() else []
    return any(each["step"] == step and not each["why_pruned"] for each in map(json.loads, lines))


def may_go_on(step):
    return gate.exists() if step == 2 else step not in (1, 3) or has_passed(step)


step = int(saved.read_text()) if saved.exists() else 0
is_compared = not (run / "taken-up").exists()
while step < 9:
    while is_compared and not (notices or may_go_on(step)):
        time.sleep(0.02)
    if notices:
        saved.write_text(str(step))
        sys.exit(1)
    if score < 0:
        sys.exit("this run is broken")
    step += 1
    with (run / "metrics.jsonl").open("a") as file:
        print(json.dumps({"step": step, "height": score}), file=file)
