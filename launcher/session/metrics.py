"""metrics.jsonl, the previews and TensorBoard. They show each step once, however often it was run."""

import io
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.files import publishing
from launcher.runs.metrics import as_line, drop_steps_from


class MetricsWriter:
    def __init__(self, run: Run, attempt: int, first_step: int) -> None:
        """Drops what earlier attempts logged from `first_step` on, since that work was not kept."""
        from torch.utils.tensorboard import SummaryWriter  # slow, and only rank 0 needs it

        self._run = run
        self._last, self.latest = drop_steps_from(run, first_step)
        # Unbuffered, so that a kill loses nothing and a forked loader worker has nothing to flush.
        self._lines = run.metrics.open("ab", buffering=0)
        self._board = SummaryWriter(
            str(run.path / "tensorboard"),
            purge_step=first_step,
            max_queue=1000,
            filename_suffix=f".attempt-{attempt:04}",
        )

    def write(self, lines: Mapping[int, Mapping[str, float]]) -> None:
        for step, values in lines.items():
            self._write_line(step, values)
        self._board.flush()  # its queue would not outlive a kill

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
        for name, value in values.items():
            self._board.add_scalar(name, value, step)

    def write_picture(self, step: int, name: str, picture: Any) -> None:
        from PIL import Image

        pixels = as_pixels(name, picture)
        self._board.add_image(name, pixels, step, dataformats="HWC")
        self._board.flush()
        png = io.BytesIO()
        Image.fromarray(pixels).save(png, "png")
        self._run.previews.mkdir(exist_ok=True)
        with publishing(self._run.previews / (re.sub(r"[^\w.-]+", "-", name) + ".png"), durable=False) as file:
            file.write(png.getvalue())

    def close(self) -> None:
        self._lines.close()
        self._board.close()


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
