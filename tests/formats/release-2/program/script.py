import json
import os
import sys
from pathlib import Path

import torch

import launcher

VARIABLES = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK NODE_RANK MASTER_ADDR MASTER_PORT LAUNCHER_RUN"

if int(os.environ.get("WORLD_SIZE", 1)) > 1:
    assert all(name in os.environ for name in [*VARIABLES.split(), "TORCHELASTIC_RUN_ID"])
Path(sys.argv[1], "words.json").write_text(json.dumps(sys.argv[2:]))
model = torch.nn.Linear(1, 1)
session = launcher.Session(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
for step in session.steps(total=2):
    assert session.step == step
    session.log({"a/b": step}, loss=torch.tensor(float(sys.argv[2])))
