"""The logger that every run has. It writes local files, so rank 0 calls it directly."""

from collections.abc import Mapping
from typing import Any

from launcher.runs.logger import LoggedRun, Logger


class TensorBoard(Logger):
    def __init__(self, attempt: int) -> None:
        self._suffix = f".attempt-{attempt:04}"

    def start(self, run: LoggedRun) -> None:
        """Unlike a tracker, it can drop the steps that are about to be done again."""
        from torch.utils.tensorboard import SummaryWriter  # slow, and only rank 0 needs it

        self._writer: Any = SummaryWriter(str(run.folder), purge_step=run.step, filename_suffix=self._suffix)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """In one event, since writing each costs as much as a small model's step."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        summary = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in values.items()])
        self._writer.file_writer.add_summary(summary, step)

    def picture(self, step: int, name: str, pixels: Any) -> None:
        self._writer.add_image(name, pixels, step, dataformats="HWC")

    def flush(self) -> None:
        self._writer.flush()  # its queue would not outlive a kill

    def close(self, state: str) -> None:
        self._writer.close()
