"""metrics.jsonl, the previews and TensorBoard. They show each step once, however often it was run.

The first is cut off in place, so that a resume reads only its end. It is also the trackers' queue, which outlives a
requeue.
"""

import io
import logging
import math
import os
import re
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import google_crc32c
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
    def __init__(self, run: Run, attempt: int, first_step: int, steps_before: int = 0) -> None:
        """Drops what earlier attempts logged from `first_step` on, since that work was not kept."""
        self._run, self._steps_before = run, steps_before
        since = steps_before + 1 if steps_before else 0  # all before is an earlier training's
        first_step = max(steps_before + first_step, since)
        self._last, self.latest = drop_steps_from(run, first_step, since)
        # Unbuffered, so that a kill loses nothing and a forked loader worker has nothing to flush.
        self._lines = run.metrics.open("ab", buffering=0)
        self._board: Logger = TensorBoard(attempt)
        with self._board_errors():
            folder, settings = run.path / "tensorboard", training_settings(run.config_values())
            self._board.start(LoggedRun(run.identity() or "", run.name, run.path, folder, settings, first_step))

    def write(self, lines: Mapping[int, Mapping[str, float]]) -> None:
        lines = {self._steps_before + step: values for step, values in lines.items()}
        for step, values in lines.items():
            self._write_line(step, values)
        with self._board_errors():
            for step, values in lines.items():
                self._board.scalars(step, values)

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
        pixels = as_pixels(name, picture)
        with self._board_errors():
            self._board.picture(step, name, pixels)
        self._run.previews.mkdir(exist_ok=True)
        with publishing(self._run.previews / (re.sub(r"[^\w.-]+", "-", name) + ".png"), durable=False) as file:
            file.write(_as_png(pixels, step=str(step), name=name))  # the run's loggers read these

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
    """The logger that every run has. It writes a local file, so rank 0 calls it directly.

    The library's own writer queues events in a thread, where a kill loses them, and is slower than a small step.
    """

    def __init__(self, attempt: int) -> None:
        self._attempt = attempt

    def start(self, run: LoggedRun) -> None:
        """Unlike a tracker, it can drop the steps that are about to be done again."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # only rank 0 needs them

        run.folder.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{int(time.time())}.attempt-{self._attempt:04}"  # they are read in this order
        self._file, self._event = (run.folder / name).open("ab", buffering=0), Event
        self._write(run.step, file_version="brain.Event:2")
        self._write(run.step, session_log={"status": SessionLog.START})

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._write(step, summary={"value": [{"tag": name, "simple_value": value} for name, value in values.items()]})

    def picture(self, step: int, name: str, pixels: Any) -> None:
        height, width, channels = pixels.shape
        image = {"height": height, "width": width, "colorspace": channels, "encoded_image_string": _as_png(pixels)}
        self._write(step, summary={"value": [{"tag": name, "image": image}]})

    def close(self, state: str) -> None:
        self._file.close()

    def _write(self, step: int, **fields: Any) -> None:
        """As a TFRecord."""
        event = self._event(wall_time=time.time(), step=step, **fields).SerializeToString()
        length = struct.pack("<Q", len(event))
        self._file.write(length + _masked_crc(length) + event + _masked_crc(event))


def _masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _as_png(pixels: np.ndarray, **labels: str) -> bytes:
    from PIL import Image, PngImagePlugin

    png, info = io.BytesIO(), PngImagePlugin.PngInfo()
    for key, text in labels.items():
        info.add_text(key, text)
    Image.fromarray(pixels).save(png, "png", pnginfo=info)
    return png.getvalue()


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
