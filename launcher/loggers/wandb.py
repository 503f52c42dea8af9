"""Weights & Biases."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from launcher.errors import UserError
from launcher.runs.directory import SWEEP_FILE
from launcher.runs.logger import LoggedRun, Logger

# These would describe the process that delivers, not the training.
_LEFT_OUT = {"console": "off", "x_disable_stats": True, "x_disable_meta": True, "x_save_requirements": False}
_LONGEST_GROUP = 128  # its server refuses the run for a longer one


class Wandb(Logger):
    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: str | None = None,
    ) -> None:
        if not ((spec := find_spec("wandb")) and spec.origin):  # a folder of its logs has none
            raise UserError("wandb is not installed. Run: pip install wandb")
        if mode not in (None, "online", "offline"):
            raise UserError("mode is online or offline.")
        if not isinstance(tags, list | None):
            raise UserError("tags is a list, such as [baseline].")
        # W&B itself would refuse these only once the run has left the queue.
        if project is not None and not re.fullmatch(r"[^/\\#?%:]{0,128}", str(project)):
            raise UserError(
                "project has up to 128 characters, and none of / \\ # ? % or a colon. A team is its entity."
            )
        if len(str(group)) > _LONGEST_GROUP:
            raise UserError(f"group has up to {_LONGEST_GROUP} characters.")
        if not all(1 <= len(str(tag)) <= 64 for tag in tags or ()):
            raise UserError("each of the tags has 1 to 64 characters.")
        texts = {"project": project, "entity": entity, "group": group, "mode": mode}
        self._options: dict[str, Any] = {name: str(value) for name, value in texts.items() if value is not None}
        self._options["tags"] = tags and list(map(str, tags))

    def start(self, run: LoggedRun) -> int | None:
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        os.environ.pop("WANDB_SERVICE", None)  # that of a script which has submitted the run
        import wandb

        with suppress(Exception):  # its helper process may be gone: some sites signal every process of a job
            wandb.teardown(exit_code=1)
        sweep = run.path.parent.name[:_LONGEST_GROUP] if (run.path.parent / SWEEP_FILE).exists() else None
        self._run = wandb.init(
            **{"group": sweep, **self._options},
            id=run.id,
            name=run.name,
            dir=run.folder,
            resume="allow",
            settings=wandb.Settings(**_LEFT_OUT, disable_git=True, save_code=False),
        )
        self._run.config.update(dict(run.settings), allow_val_change=True)
        if self._run.offline:
            self._open_step = run.step
            return None
        self._open_step = self._run.summary.get("_step", -1) + 1  # its own `step` is 0 until something is logged
        return self._open_step - 1

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        self._open_step = max(self._open_step, step)  # it drops what comes for a step that it has closed
        self._run.log(dict(values), step=self._open_step)
        _ = self._run.step  # raises if its helper process has gone, which `log` does not wait for

    def picture(self, step: int, name: str, pixels: Any) -> None:
        import wandb
        from PIL import Image

        self.scalars(step, {name: wandb.Image(Image.fromarray(pixels))})

    def close(self, state: str) -> None:
        if state == "stopped":
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if state in ("completed", "pruned") else 1)
