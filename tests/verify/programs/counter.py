"""A script without torch, whose steps cannot be seen. With the argument `forgets`, it does not load its total."""

import json
import sys
import time
from pathlib import Path

path = Path(sys.argv[2], "state.json")
path.parent.mkdir(exist_ok=True)
state = json.loads(path.read_text()) if path.exists() else {"step": 0, "total": 0}
if sys.argv[1] == "forgets":
    state["total"] = 0
while state["step"] < 20:
    time.sleep(0.2)
    state = {"step": state["step"] + 1, "total": state["total"] + state["step"]}
    path.with_suffix(".partial").write_text(json.dumps(state))
    path.with_suffix(".partial").replace(path)
