"""A checkpoint's sharded tensors. Each rank writes its own, and all else stays in the checkpoint's one file."""

import pickle
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import EnumType
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from launcher.core.parts import checksum
from launcher.core.world import World
from launcher.errors import UserError
from launcher.job.data.transfer import map_leaves
from launcher.job.sharding.tensors import is_sharded
from launcher.runs.directory import Run

_MARK = "__launcher_shards__"
_KEYS = ("model", "evaluated", "optimizers", "callbacks")
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


def write_shards(state: dict[str, Any], run: Run, world: World) -> dict[str, Any]:
    """All ranks call it. Returns `state` with marks in place of its sharded tensors, and with its parts."""
    tensors: dict[str, Tensor] = {}
    keys: dict[int, str] = {}

    def mark(value: Any) -> Any:
        if not is_sharded(value):
            return value
        key = keys.setdefault(id(value), str(len(keys)))
        tensors[key] = value.detach()
        return {_MARK: key, "shape": list(value.shape), "dtype": value.dtype}

    marked = state | {key: map_leaves(mark, state[key]) for key in _KEYS}
    # A name of its own, so that an earlier checkpoint of this step stays whole until this one replaces it.
    folder = run.checkpoint_parts / world.from_first(lambda: f"step-{state['step']:09}-{uuid.uuid4().hex[:8]}")
    with _raising_the_cause():
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder))
    own = [*folder.glob(f"__{world.rank}_*"), *([folder / ".metadata"] if world.is_first else [])]
    checksums = world.gather({str(path.relative_to(run.checkpoints)): checksum(path) for path in own})
    parts = {name: value for each in checksums for name, value in each.items()}
    return marked | {"shards": str(folder.relative_to(run.checkpoints)), "parts": parts}


def read_shards(
    saved: dict[str, Any], folder: Path, empty: Callable[[list[int], torch.dtype], Tensor], wanted: tuple[str, ...]
) -> None:
    """Puts tensors from `empty`, whole or sharded, in place of the marks under the `wanted` keys, and fills them."""
    tensors: dict[str, Tensor] = {}

    def unmark(value: Any) -> Any:
        if isinstance(value, dict) and _MARK in value:
            if value[_MARK] not in tensors:
                tensors[value[_MARK]] = empty(value["shape"], value["dtype"])
            return tensors[value[_MARK]]
        if isinstance(value, dict):
            for key, item in value.items():
                value[key] = unmark(item)  # a Counter's update() would add
        return type(value)(map(unmark, value)) if type(value) in (list, tuple) else value

    for key in set(_KEYS).intersection(wanted):
        saved[key] = unmark(saved[key])
    reader = _SafeReader(folder / saved["shards"])
    reader.read_metadata()  # torch would bury its error
    if all(tensor.is_meta for tensor in tensors.values()):
        return
    # It warns that each rank reads by itself, which is meant.
    with _raising_the_cause(), warnings.catch_warnings(action="ignore", category=UserWarning):
        dcp.load(tensors, storage_reader=reader, no_dist=True)


@contextmanager
def _raising_the_cause() -> Iterator[None]:
    """torch's wrapper is no `Exception`, and would hide a full disk."""
    try:
        yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise cause from None


class _SafeReader(dcp.FileSystemReader):
    """torch's own would unpickle anything in the metadata. Tensors it reads with `weights_only=True`."""

    def read_metadata(self, *arguments: Any, **options: Any) -> Any:
        path = Path(self.path) / ".metadata"
        with path.open("rb") as file:
            try:
                metadata = _MetadataUnpickler(file).load()
            except pickle.UnpicklingError as error:
                raise UserError(f"{path} is not safe to load: {error}. Use another checkpoint.") from None
        if not all(isinstance(each, dcp.TensorStorageMetadata) for each in metadata.state_dict_metadata.values()):
            raise UserError(f"{path} is not safe to load: it has more than tensors. Use another checkpoint.")
        return metadata


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):  # Python 3.11 pickles a member of an enum so
            return _member_of
        is_plain = module == "torch" and (name == "Size" or isinstance(getattr(torch, name, None), torch.dtype))
        if not is_plain and name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def _member_of(kind: Any, name: str) -> Any:
    if not isinstance(kind, EnumType):
        raise pickle.UnpicklingError(f"it takes the attribute {name}")
    return kind[name]
