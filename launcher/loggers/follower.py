"""Gives one logger what the run has written and the logger has not had yet."""

import hashlib
import logging
import math
import uuid
from collections.abc import Callable
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from msgspec.structs import replace
from PIL import Image

from launcher.actions.run_settings import settings_of
from launcher.config.secrets import without_secrets
from launcher.runs.changes import training_settings
from launcher.runs.deliveries import Delivery, read_delivery, write_delivery
from launcher.runs.directory import Run
from launcher.runs.files import Record
from launcher.runs.history import read_history
from launcher.runs.logger import LoggedRun, Logger
from launcher.runs.metrics import read_metrics_from

POLL_SECONDS = 1.0
MAX_PAUSE_SECONDS = 60.0

log = logging.getLogger(__name__)


class Superseded(BaseException):
    """A later start of the run has a follower of its own."""


class Follower:
    def __init__(self, run: Run, folder: Path, build: Callable[[], Logger]) -> None:
        self._run, self._folder, self._build = run, folder, build
        self._logger: Logger | None = None  # while it is started and has not failed
        self._has_begun = not run.inherited_settings.exists()
        self._delivery = replace(_without_discarded_steps(run, read_delivery(folder)), owner=uuid.uuid4().hex)
        write_delivery(folder, self._delivery)

    def follow(self, ending: SimpleQueue[str]) -> bool:
        """Until `ending` gives the state that the run has ended in. Returns whether all has been delivered."""
        pause = 0.0
        while True:
            try:
                state = ending.get(timeout=pause)
                break
            except Empty:
                pause = POLL_SECONDS if self._try(None) else min(MAX_PAUSE_SECONDS, max(POLL_SECONDS, 2 * pause))
        was_started = self._logger is not None  # then the signal that ended the ranks may have broken it
        return self._try(state) or (was_started and self._try(state))

    def _try(self, state: str | None) -> bool:
        try:
            self._deliver(state)
        except (Exception, SystemExit) as error:
            self._note_failure(error)
            return False
        return True

    def _deliver(self, state: str | None) -> None:
        logger = self._logger = self._logger or self._start()
        if self._has_own_curves():
            self._send_what_is_new(logger)
        logger.flush()
        if state:
            logger.close(state)
        if self._delivery.error:
            self._record(error=None)

    def _start(self) -> Logger:
        run, logger = self._run, self._build()
        identity = run.identity() or hashlib.sha256(bytes(run.path)).hexdigest()[:32]
        identity += f"-{self._delivery.replaced + 1}" if self._delivery.replaced else ""
        settings = _settings_to_show(run.config_values())
        held = logger.start(LoggedRun(identity, run.name, run.path, self._folder, settings, self._delivery.step + 1))
        if isinstance(held, int) and held != self._delivery.step:
            self._record(step=held, names=None)
        return logger

    def _has_own_curves(self) -> bool:
        """A branch starts with a copy of another run's, whose later steps rank 0 drops when it begins."""
        self._has_begun = self._has_begun or any(
            each.start_step is not None for each in read_history(self._run).attempts
        )
        return self._has_begun

    def _send_what_is_new(self, logger: Logger) -> None:
        pictures = self._new_pictures()
        for record in read_metrics_from(self._run, self._delivery.step):
            step = int(record.pop("step"))
            while pictures and pictures[0][0] < step:
                self._send_picture(logger, *pictures.pop(0))
            self._send_values(logger, step, record)
        for picture in pictures:
            self._send_picture(logger, *picture)

    def _send_values(self, logger: Logger, step: int, record: Record) -> None:
        before = self._delivery
        if step < before.step or (step == before.step and before.names is None):
            return
        sent = (before.names or []) if step == before.step else []
        values = {
            name: math.nan if value is None else value
            for name, value in record.items()
            if name not in sent and isinstance(value, int | float | None)
        }
        if values:
            self._record(step=step, names=[*sent, *values])  # first, so that a kill repeats nothing
            try:
                logger.scalars(step, values)
            except (Exception, SystemExit):
                self._record(step=before.step, names=before.names)
                raise

    def _new_pictures(self) -> list[tuple[int, str, np.ndarray]]:
        """Only the latest of each name is kept, so a logger that is behind misses some."""
        pictures = []
        for path in self._run.previews.glob("*.png"):
            with Image.open(path) as image:
                step, name = int(image.info.get("step", -1)), image.info.get("name", "")
                if self._delivery.pictures.get(name, -1) < step:
                    pictures.append((step, name, np.array(image)))
        return sorted(pictures, key=lambda picture: picture[:2])

    def _send_picture(self, logger: Logger, step: int, name: str, pixels: np.ndarray) -> None:
        """It gets one try, so that a store that takes no pictures still gets the curves."""
        self._record(pictures=self._delivery.pictures | {name: step})
        try:
            logger.picture(step, name, pixels)
        except Exception as error:
            log.warning("The picture %s of step %d was not taken: %s", name, step, error)

    def _note_failure(self, error: BaseException) -> None:
        self._logger = None
        summary = without_secrets(f"{type(error).__name__}: {error}").partition("\n")[0][:300]
        if summary != self._delivery.error:
            log.error("It failed, and will be tried again.", exc_info=error)
            self._record(error=summary)

    def _record(self, **changes: Any) -> None:
        if read_delivery(self._folder).owner != self._delivery.owner:
            raise Superseded
        delivery = replace(self._delivery, **changes)
        write_delivery(self._folder, delivery)
        self._delivery = delivery


def _without_discarded_steps(run: Run, delivery: Delivery) -> Delivery:
    """No tracker can take steps back. So if some will be done again in another way, it gets a new run."""
    config = run.config_values()
    settings = hashlib.sha256(repr([training_settings(config), run.code().name]).encode()).hexdigest()
    saved_step = max(run.checkpoint_steps(), default=math.inf if config.get("command") else 0)
    if delivery.settings not in ("", settings) and delivery.step > saved_step:
        return Delivery(settings=settings, replaced=delivery.replaced + 1)
    return replace(delivery, settings=settings)


def _settings_to_show(config: Record) -> Record:
    """A command's options are among them, under their own names."""
    options = settings_of(config) if config.get("command") else {}
    return training_settings(config) | {key: value for key, value in options.items() if key.split(".")[0] not in config}
