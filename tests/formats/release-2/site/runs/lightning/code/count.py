import json
import os
import signal
import sys
import time
from pathlib import Path

signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
factor = int(Path("data/factor.dat").read_text())
saved = Path(sys.argv[1], "checkpoint.json")
state = json.loads(saved.read_text()) if saved.exists() else {"step": 0, "value": 1}
print(f"starting from step {state['step']}", flush=True)
while state["step"] < 6:
    state = {"step": state["step"] + 1, "value": state["value"] * factor + state["step"]}
    saved.write_text(json.dumps(state))
    if str(state["step"]) == os.environ.get("STOP_AFTER"):
        time.sleep(60)
