"""One rank of a supervised run."""

import os

from launcher.job.trainer import Trainer
from launcher.runs import protocol

Trainer(os.environ[protocol.RUN])()
