"""Makes the logger that an entry of `loggers` names."""

from pathlib import Path

from launcher.config.schema import Named
from launcher.job.settings import construct, find_class
from launcher.loggers.mlflow import Mlflow
from launcher.loggers.wandb import Wandb
from launcher.runs.logger import Logger

_SHIPPED = {"wandb": Wandb, "mlflow": Mlflow}


def build_logger(entry: Named, code: Path | None) -> Logger:
    return construct(find_class(entry.name, _SHIPPED, Logger, ("name",), code), (), **entry.arguments)
