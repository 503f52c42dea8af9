"""One rank of a local run."""

import os

from launcher.training.trainer import Trainer

Trainer(os.environ["LAUNCHER_RUN"])()
