"""One rank of a supervised run."""

import os

from launcher.runs import protocol
from launcher.training.trainer import Trainer

Trainer(os.environ[protocol.RUN])()
