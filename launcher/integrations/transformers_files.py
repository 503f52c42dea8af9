"""The Trainer reads and writes its checkpoints as folders. A checkpoint of the run holds the files of one."""

import shutil
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from transformers import TrainerState
from transformers.trainer_utils import SaveStrategy

from launcher.core.script import ScriptRank
from launcher.integrations.wrapping import changed, nothing


class TrainerFiles:
    def __init__(self, rank: ScriptRank, trainer: Any) -> None:
        self._rank, self._trainer = rank, trainer
        self._staging = rank.run.checkpoints / "staging"
        self.unpacked = self._staging / "resume"
        self.weights: set[str] = set()  # the names of those that were last packed
        self.clear()

    def pack(self) -> dict[str, torch.Tensor]:
        rank, trainer = self._rank, self._trainer
        folder = self._staging / f"checkpoint-{rank.step}"
        # The user's own checkpoints must not be rotated out. Ours must not be published, nor taken for their best.
        ours = {"output_dir": str(self._staging), "push_to_hub": False, "save_strategy": SaveStrategy.NO}
        with changed(trainer.args, **ours, save_only_model=False), changed(trainer, store_flos=nothing):
            trainer._save_checkpoint(trainer.model_wrapped, None)
        rank.world.barrier()
        paths = [path for path in folder.rglob("*") if path.is_file()] if rank.world.is_first else []
        files = {str(path.relative_to(folder)): torch.from_numpy(np.fromfile(path, np.uint8)) for path in paths}
        weights = (path for path in paths if path.match("model*.safetensors"))
        self.weights = set(rank.world.from_first(lambda: [name for path in weights for name in _names_in(path)]))
        self.clear()
        return files

    def unpack(self, files: Mapping[str, torch.Tensor]) -> None:
        for name, content in files.items():
            if not (path := (self.unpacked / name).resolve()).is_relative_to(self.unpacked.resolve()):
                raise ValueError(f"The checkpoint names a file outside its folder: {name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            content.numpy().tofile(path)

    def trainer_state(self) -> TrainerState:
        return TrainerState.load_from_json(f"{self.unpacked}/trainer_state.json")

    def clear(self) -> None:
        if self._rank.world.is_first:
            shutil.rmtree(self._staging, ignore_errors=True)


def _names_in(path: Any) -> list[str]:
    with safe_open(path, "pt") as file:
        return list(file.keys())
