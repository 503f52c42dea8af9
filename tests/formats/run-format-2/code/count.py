import signal
import sys
import time
from pathlib import Path

from length import STEPS

signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
state = Path(sys.argv[1])
start = int(state.read_text()) if state.exists() else 0
print(f"starting from step {start}")
for step in range(start + 1, STEPS + 1):
    state.write_text(str(step))
    if step == 3:
        time.sleep(60)
