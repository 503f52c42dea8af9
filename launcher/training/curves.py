"""metrics.jsonl and TensorBoard, written by rank 0. Both show each step once, however often it was run."""

import io
import json
import math
import re
import struct
import time
from collections.abc import Mapping
from typing import Any

import google_crc32c
import numpy as np
import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.files import publishing, read_records


class Curves:
    def __init__(self, run: Run, attempt: int, first_step: int) -> None:
        """Drops what earlier attempts logged from `first_step` on, since that work was not kept."""
        self._run = run
        kept = [record for record in read_records(run.metrics) if record["step"] < first_step]
        with publishing(run.metrics, durable=False) as file:
            file.writelines(json.dumps(record).encode() + b"\n" for record in kept)
        self.latest: dict[str, Any] = {key: value for record in kept for key, value in record.items() if key != "step"}
        (run.path / "tensorboard").mkdir(exist_ok=True)
        # Unbuffered, so that a kill loses nothing and a forked loader worker has nothing to flush.
        self._lines = run.metrics.open("ab", buffering=0)
        self._board = (run.path / "tensorboard" / f"events.out.tfevents.{int(time.time())}.attempt-{attempt:04}").open(
            "ab", buffering=0
        )
        self._write_event(Event(file_version="brain.Event:2"))
        self._write_event(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))  # a purge

    def write(self, step: int, values: Mapping[str, float]) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in values.items()}  # JSON has no NaN
        self._lines.write(json.dumps({"step": step, **finite}).encode() + b"\n")
        self.latest |= finite
        event = Event(step=step)
        for key, value in values.items():
            event.summary.value.add(tag=key, simple_value=value)
        self._write_event(event)

    def write_picture(self, step: int, name: str, picture: Any) -> None:
        from PIL import Image

        array = (
            picture.detach().cpu() if isinstance(picture, torch.Tensor) else torch.tensor(np.ascontiguousarray(picture))
        )
        if array.ndim != 3 or array.shape[2] != 3:
            raise UserError(f"The preview {name} has the shape {tuple(array.shape)}. Return [height, width, 3].")
        if array.is_floating_point():
            array = array.float().nan_to_num().clamp(0, 1).mul(255).round()
        png = io.BytesIO()
        Image.fromarray(array.to(torch.uint8).numpy()).save(png, "png")
        event = Event(step=step)
        image = event.summary.value.add(tag=name).image
        image.height, image.width, image.colorspace = array.shape
        image.encoded_image_string = png.getvalue()
        self._write_event(event)
        self._run.previews.mkdir(exist_ok=True)
        with publishing(self._run.previews / (re.sub(r"[^\w.-]+", "-", name) + ".png"), durable=False) as file:
            file.write(png.getvalue())

    def close(self) -> None:
        self._lines.close()
        self._board.close()

    def _write_event(self, event: Event) -> None:
        """SummaryWriter computes these checksums in Python and queues events in a thread, where a kill loses them."""
        event.wall_time = time.time()
        data = event.SerializeToString()
        length = struct.pack("<Q", len(data))
        self._board.write(length + _masked_checksum(length) + data + _masked_checksum(data))


def _masked_checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
