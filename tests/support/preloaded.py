"""What the server of forks.py imports."""

import gc
from importlib import import_module

MODULES = (
    *("torch._dynamo", "torch.utils.tensorboard", "torchmetrics", "pytest", "hypothesis", "launcher.session"),
    *("launcher.job.loop", "launcher.job.evaluation", "launcher.core.sharded", "launcher.job.model.mesh"),
)

for name in MODULES:
    import_module(name)
gc.freeze()  # or each fork would copy the pages of all objects at its first collection
