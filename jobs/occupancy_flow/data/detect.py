"""Which kind of data a path holds."""

from jobs.occupancy_flow.data.legacy import LegacySamples
from jobs.occupancy_flow.data.prepared import MANIFEST, PreparedSamples
from jobs.occupancy_flow.data.raw import RawRecords
from jobs.occupancy_flow.data.source import Source
from jobs.occupancy_flow.womd.files import Paths, as_paths, find_files
from launcher import UserError


def open_source(paths: Paths) -> Source:
    listed = as_paths(paths)
    if prepared := [path for path in listed if (path / MANIFEST).is_file()]:
        if len(listed) > 1:
            raise UserError(
                f"{prepared[0]} is a prepared folder, which must be given alone. Prepare all the data into one."
            )
        return PreparedSamples.open(prepared[0])
    files = tuple(find_files(listed))
    by_kind = {file.suffix == ".npz": file for file in files}
    if len(by_kind) > 1:
        raise UserError(
            f"{by_kind[True]} is an .npz sample and {by_kind[False]} is not. Give one kind of data at a time."
        )
    return LegacySamples(files) if True in by_kind else RawRecords(files)
