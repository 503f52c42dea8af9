"""A checkpoint's sharded tensors. Each rank writes its own, and all else stays in the checkpoint's one file."""

import pickle
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import EnumType
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed import tensor as dtensor

from launcher.config.section import Key, dotted
from launcher.core.checkpoints import Empty, Parts, checksum
from launcher.core.nested import INSIDE, map_tensors, walk
from launcher.core.registry import States
from launcher.core.torch_internals import is_sharded
from launcher.core.world import World
from launcher.errors import UserError
from launcher.runs.files import publishing

_MARK = "__launcher_shards__"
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


def write_shards(states: States, folder: Path, world: World) -> tuple[States, Parts]:
    """All ranks call it. Returns the states with marks in place of their sharded tensors, and on rank 0 the parts.

    No rank waits for another but rank 0, and none needs a process group, which a script may have destroyed by now.
    """
    names: dict[int, str] = {}
    own: dict[str, Tensor] = {}

    def mark(tensor: Any, key: Key) -> Any:
        if not is_sharded(tensor):
            return tensor
        if tensor.device_mesh.size() != world.size:
            raise UserError(f"{dotted(key)} is spread over only some of the ranks, which launcher cannot save.")
        name = names.setdefault(id(tensor), str(len(names)))
        places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
        if not any(placement.is_replicate() and index for placement, index in places):  # one copy is enough
            own[name] = tensor.detach()
        return {_MARK: name, "shape": list(tensor.shape), "dtype": tensor.dtype, "layout": _layout_of(tensor)}

    marked = {key: map_tensors(mark, state, key) for key, state in states.items()}
    written = world.gather_on_first(_write_own(own, folder, world.rank))
    if not written:
        return marked, {}
    _join_metadata(folder, [rank for rank, files in enumerate(written) if files])
    checksums = {name: value for files in written for name, value in files.items()}
    checksums[".metadata"] = checksum(folder / ".metadata")
    return marked, {f"{folder.parent.name}/{folder.name}/{name}": value for name, value in checksums.items()}


def _write_own(tensors: dict[str, Tensor], folder: Path, rank: int) -> dict[str, int]:
    if not tensors:
        return {}
    with _raising_the_cause():
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder / str(rank)), no_dist=True)
    path = (folder / str(rank) / _file_of(0)).rename(folder / _file_of(rank))
    return {path.name: checksum(path)}


def _join_metadata(folder: Path, ranks: list[int]) -> None:
    """Makes one checkpoint of the ranks' own, as torch would have written it."""
    joined = dcp.Metadata({}, storage_data={})
    for rank in ranks:
        metadata = _SafeReader(folder / str(rank)).read_metadata()
        for name, tensor in metadata.state_dict_metadata.items():
            whole: Any = joined.state_dict_metadata.setdefault(name, replace(tensor, chunks=[]))
            whole.chunks += tensor.chunks
        for index, place in metadata.storage_data.items():
            joined.storage_data[index] = replace(place, relative_path=_file_of(rank))
        shutil.rmtree(folder / str(rank))
    with publishing(folder / ".metadata") as file:
        pickle.dump(joined, file)


def _file_of(rank: int) -> str:
    return f"__{rank}_0.distcp"


def _layout_of(tensor: Any) -> str:
    return f"{tensor.placements} {tensor.device_mesh.mesh_dim_names}"


def empty_like_one_of(parameters: list[Any]) -> Empty:
    """Spreads a tensor as the parameters are that have its layout and shape. With none, it is whole."""
    by_layout = {_layout_of(each): each for each in parameters}

    def empty(mark: dict[str, Any]) -> Tensor:
        if not parameters:
            return torch.empty(mark["shape"], dtype=mark["dtype"])
        like = by_layout.get(mark.get("layout", ""))
        if like is None:
            like = next((each for each in parameters if list(each.shape) == mark["shape"]), parameters[0])
        return dtensor.empty(
            mark["shape"], dtype=mark["dtype"], device_mesh=like.device_mesh, placements=like.placements
        )

    return empty


def read_shards(value: Any, folder: Path, empty: Empty) -> Any:
    """`value` with a tensor from `empty`, whole or sharded, in place of each mark, and filled."""
    tensors: dict[str, Tensor] = {}

    def unmark(each: Any, key: Key) -> Any:
        if not (isinstance(each, dict) and _MARK in each):
            return INSIDE
        if each[_MARK] not in tensors:
            tensors[each[_MARK]] = empty(each)
        return tensors[each[_MARK]]

    value = walk(value, unmark)
    if tensors:
        reader = _SafeReader(folder)
        reader.read_metadata()  # torch would bury its error
        if not all(tensor.is_meta for tensor in tensors.values()):
            with _raising_the_cause():
                dcp.load(tensors, storage_reader=reader, no_dist=True)
    return value


@contextmanager
def _raising_the_cause() -> Iterator[None]:
    """torch's wrapper is no `Exception`, and would hide a full disk."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that each rank works by itself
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
