"""Rank 0's address, which it leaves in the run directory for the others. It imports no torch."""

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from launcher.core.placement import Placement
from launcher.errors import UserError
from launcher.runs.directory import Run

JOIN_SECONDS = 1800
LOOKS_PER_SECOND = 250  # by all ranks together


def address_file(run: Run, placement: Placement) -> Path:
    return run.events / f"address-{placement.launch}.json"


def wait_for_address(run: Run, placement: Placement) -> tuple[str, int]:
    path, deadline = address_file(run, placement), time.monotonic() + JOIN_SECONDS
    while time.monotonic() < deadline:
        os.close(os.open(path.parent, os.O_RDONLY))  # or NFS would go on saying that the file is absent
        with suppress(FileNotFoundError):
            return msgspec.json.decode(path.read_bytes(), type=tuple[str, int])
        time.sleep(0.02 + placement.size / LOOKS_PER_SECOND)
    raise UserError(f"Rank {placement.rank} never saw {path}. Put the run directory on a shared file system.")
