"""STrajNet under the names of the first release. It is now in `models.strajnet`."""

import sys

from jobs.occupancy_flow.model.strajnet import GRID_MULTIPLE, STrajNet
from jobs.occupancy_flow.models.strajnet import actors, decoder, flow_attention, settings, swin
from jobs.occupancy_flow.models.strajnet.settings import ModelParams

__all__ = ["GRID_MULTIPLE", "ModelParams", "STrajNet"]

for _module in (actors, decoder, flow_attention, settings, swin):
    sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module
