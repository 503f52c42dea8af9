"""metrics.jsonl, the previews and TensorBoard. They show each step once, however often it was run."""

import io
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from launcher.errors import UserError
from launcher.runs.changes import training_settings
from launcher.runs.directory import Run
from launcher.runs.files import publishing
from launcher.runs.logger import LoggedRun, Logger
from launcher.runs.metrics import as_line, drop_steps_from

log = logging.getLogger(__name__)


class MetricsWriter:
    def __init__(self, run: Run, attempt: int, first_step: int) -> None:
        """Drops what earlier attempts logged from `first_step` on, since that work was not kept."""
        self._run = run
        self._last, self.latest = drop_steps_from(run, first_step)
        # Unbuffered, so that a kill loses nothing and a forked loader worker has nothing to flush.
        self._lines = run.metrics.open("ab", buffering=0)
        self._board: Logger = TensorBoard(attempt)
        with self._board_errors():
            folder, settings = run.path / "tensorboard", training_settings(run.config_values())
            self._board.start(LoggedRun(run.identity() or "", run.name, run.path, folder, settings, first_step))

    def write(self, lines: Mapping[int, Mapping[str, float]]) -> None:
        for step, values in lines.items():
            self._write_line(step, values)
        with self._board_errors():
            for step, values in lines.items():
                self._board.scalars(step, values)
            self._board.flush()

    def _write_line(self, step: int, values: Mapping[str, float]) -> None:
        """More values for the step of the last line are merged into that line."""
        finite = finite_or_none(values)
        if self._last.get("step") == step:
            self._lines.truncate(self._lines.seek(0, os.SEEK_END) - len(as_line(self._last)))
        else:
            self._last = {"step": step}
        self._last |= finite
        self._lines.write(as_line(self._last))
        self.latest |= finite

    def write_picture(self, step: int, name: str, picture: Any) -> None:
        from PIL import Image, PngImagePlugin

        pixels = as_pixels(name, picture)
        with self._board_errors():
            self._board.picture(step, name, pixels)
            self._board.flush()
        png, labels = io.BytesIO(), PngImagePlugin.PngInfo()  # the run's loggers read these
        labels.add_text("step", str(step))
        labels.add_text("name", name)
        Image.fromarray(pixels).save(png, "png", pnginfo=labels)
        self._run.previews.mkdir(exist_ok=True)
        with publishing(self._run.previews / (re.sub(r"[^\w.-]+", "-", name) + ".png"), durable=False) as file:
            file.write(png.getvalue())

    def close(self) -> None:
        self._lines.close()
        with self._board_errors():
            self._board.close("stopped")

    @contextmanager
    def _board_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("TensorBoard gets nothing more from this attempt: %s", error)
            self._board = Logger()


class TensorBoard(Logger):
    """The logger that every run has. It writes local files, so rank 0 calls it directly."""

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


def finite_or_none(values: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def as_pixels(name: str, picture: Any) -> np.ndarray:
    array = picture.detach().cpu() if isinstance(picture, torch.Tensor) else torch.tensor(np.ascontiguousarray(picture))
    if array.ndim != 3 or array.shape[2] != 3:
        raise UserError(f"The preview {name} has the shape {tuple(array.shape)}. Return [height, width, 3].")
    if array.is_floating_point():
        array = array.float().nan_to_num().clamp(0, 1).mul(255).round()
    return array.to(torch.uint8).numpy()
