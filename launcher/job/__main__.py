"""One rank of a supervised run."""

import os

from launcher.job.trainer import Trainer, import_torch
from launcher.runs import protocol, standby
from launcher.supervisor import probes

probes.install()
if standby.ORDERS in os.environ:
    early = standby.Standby()
    import_torch()
    early.hold()
Trainer(os.environ[protocol.RUN])()
