"""A checkpoint's sharded tensors. Each rank writes its own, and all else stays in the checkpoint's one file."""

import pickle
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import EnumType
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

from launcher.config.section import Key, dotted
from launcher.core.checkpoints import Empty, Parts, checksum
from launcher.core.nested import INSIDE, map_tensors, walk
from launcher.core.registry import States
from launcher.core.torch_internals import is_sharded, own_part, place_in_file, place_of_shard
from launcher.core.world import World
from launcher.errors import UserError
from launcher.runs.files import publishing, with_causes

LOOK_SECONDS = 0.01  # for the other ranks' shards
SPARE_SECONDS = 2.0  # that they get after a fault, beyond twice the time that rank 0's have taken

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


class Shards(NamedTuple):
    """A rank's share of one save."""

    folder: Path
    tensors: dict[Key, Any]  # the sharded ones of which it writes a part, by the first place at which each stands
    names: dict[Key, str]  # of those, in the files

    def own_parts(self) -> dict[Key, Tensor]:
        return {key: own_part(tensor) for key, tensor in self.tensors.items()}


def split_off_shards(states: States, folder: Path, world: World) -> Shards:
    """Leaves marks in `states` in place of their sharded tensors."""
    shards, names = Shards(folder, {}, {}), dict[int, str]()

    def mark(tensor: Any, key: Key) -> Any:
        if not is_sharded(tensor):
            return tensor
        if tensor.device_mesh.size() != world.size:
            raise UserError(f"{dotted(key)} is spread over only some of the ranks, which launcher cannot save.")
        if id(tensor) not in names:
            names[id(tensor)] = str(len(names))
            places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
            if not any(placement.is_replicate() and index for placement, index in places):  # one copy is enough
                shards.tensors[key], shards.names[key] = tensor, names[id(tensor)]
        layout = _layout_of(tensor)
        return {_MARK: names[id(tensor)], "shape": list(tensor.shape), "dtype": tensor.dtype, "layout": layout}

    states.update({key: map_tensors(mark, state, key) for key, state in states.items()})
    return shards


class ShardWriter:
    """Writes in torch's format, from any thread. It needs no process group, which a script may have destroyed."""

    def __init__(self, world: World, has_failed: threading.Event) -> None:
        """Once this rank `has_failed`, another may be dead, and its shards may never come."""
        self._world, self._has_failed = world.for_thread("shards"), has_failed

    def write(self, shards: Shards, values: Mapping[Key, Tensor]) -> Parts | None:
        """All ranks call it, and only rank 0 waits. It gets the parts if all are there, or raises any rank's error."""
        world, start = self._world, time.monotonic()
        try:
            report = _write_own(shards, values, world.rank)
        except Exception as error:
            report = {"error": _described(error, world.rank)}
        world.announce(report)
        if not (world.is_first and self._wait_for_the_others(time.monotonic() - start)):
            return None
        reports = world.collect()
        for each in reports:
            if "error" in each:
                raise OSError(*each["error"])
        folder = shards.folder
        checksums = {_file_of(rank): each["checksum"] for rank, each in enumerate(reports) if each["tensors"]}
        with publishing(folder / ".metadata") as file:
            pickle.dump(_metadata_of([each["tensors"] for each in reports]), file)
        checksums[".metadata"] = checksum(folder / ".metadata")
        return {f"{folder.parent.name}/{folder.name}/{name}": value for name, value in checksums.items()}

    def _wait_for_the_others(self, own_seconds: float) -> bool:
        start = time.monotonic()
        while not self._world.have_all_announced():
            waited = time.monotonic() - start
            if self._has_failed.is_set() and waited > own_seconds + SPARE_SECONDS:
                return False
            if waited > self._world.timeout.total_seconds():
                raise TimeoutError(f"Another rank has not written its shards in {waited:.0f} s.")
            time.sleep(LOOK_SECONDS)
        return True


def _write_own(shards: Shards, values: Mapping[Key, Tensor], rank: int) -> dict[str, Any]:
    if not shards.tensors:
        return {"tensors": {}}
    shards.folder.parent.mkdir(exist_ok=True)
    shards.folder.mkdir(exist_ok=True)
    tensors = {}
    with publishing(path := shards.folder / _file_of(rank)) as file:
        for key, tensor in shards.tensors.items():
            value, start = values[key].detach().cpu(), file.tell()
            torch.save(value if value.untyped_storage().nbytes() == value.nbytes else value.clone(), file)
            in_file = start, file.tell() - start
            tensors[shards.names[key]] = tensor.shape, tensor.dtype, place_of_shard(tensor), in_file
    return {"tensors": tensors, "checksum": checksum(path)}


def _described(error: Exception, rank: int) -> tuple[Any, ...]:
    """The arguments of an OSError. torch hides a full disk behind an error of its own."""
    cause = next((each for each in with_causes(error) if isinstance(each, OSError) and each.errno), None)
    text = f"Rank {rank} could not write its shards: {cause.strerror if cause else repr(error)}"
    return (cause.errno, text, cause.filename and str(cause.filename)) if cause else (text,)


def _metadata_of(ranks: list[dict[str, Any]]) -> dcp.Metadata:
    tensors: dict[str, Any] = {}
    places = {}
    for rank, written in enumerate(ranks):
        for name, (shape, dtype, (offsets, sizes), in_file) in written.items():
            whole = tensors.setdefault(name, dcp.TensorStorageMetadata(TensorProperties(dtype), shape, []))
            whole.chunks.append(dcp.ChunkStorageMetadata(offsets, sizes))
            places[MetadataIndex(name, offsets)] = place_in_file(_file_of(rank), *in_file)
    return dcp.Metadata(tensors, storage_data=places)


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
