"""One rank of a supervised run."""

import os

from launcher.job.trainer import Trainer
from launcher.runs import protocol
from launcher.supervisor import probes

probes.install()
Trainer(os.environ[protocol.RUN])()
