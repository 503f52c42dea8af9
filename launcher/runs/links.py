"""The links by which a run sees files that are not its own. Each gives way when the script writes to it.

A command's Python loads this file, and may be an old one without launcher, so it uses the standard library alone.
"""

from __future__ import annotations

import os
from contextlib import suppress

_OURS = ".launcher/"  # every link of launcher's leads through the run's home

# As they are before the sitecustomize wraps them.
_mkdir, _rename, _rmdir, _symlink, _unlink = os.mkdir, os.rename, os.rmdir, os.symlink, os.unlink


def link_entries(folder: str, target: str) -> None:
    """Gives `folder` a link to each entry of `target` whose name is free. `target` is relative to the folder."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        for name in set(os.listdir(os.path.join(folder, target))) - {"__pycache__", *os.listdir(folder)}:
            with suppress(FileExistsError):
                _symlink(f"{target}/{name}", f"{folder}/{name}")


def first_link(path: str, top: str) -> str | None:
    """The first of launcher's links on the way from `top` to the absolute `path`."""
    for name in path[len(top) :].split("/")[1:] if path.startswith(f"{top}/") else ():
        top = f"{top}/{name}"
        with suppress(OSError):
            if _OURS in os.readlink(top):
                return top
    return None


def make_own(path: str, top: str, keep_content: bool = False) -> None:
    """Makes the folders that lead to `path` real ones, and frees its name, so that a write stays under `top`."""
    while link := first_link(path, top):
        try:
            target = os.readlink(link)
        except OSError:  # another rank has just done it
            continue
        spare = f"{os.path.dirname(link)}/.{os.urandom(8).hex()}.partial"
        if os.path.isdir(link):
            _mkdir(spare)
            link_entries(spare, f"../{target}")
            _replace_with_folder(link, spare)
        elif keep_content and os.path.exists(link):
            from shutil import copy2

            _rename(copy2(link, spare), link)
        else:
            with suppress(FileNotFoundError):
                _unlink(link)


def _replace_with_folder(link: str, folder: str) -> None:
    with suppress(FileNotFoundError, IsADirectoryError):
        _unlink(link)
    try:
        _rename(folder, link)
    except OSError:  # another rank was quicker
        for name in os.listdir(folder):
            if not os.path.lexists(f"{link}/{name}"):
                _rename(f"{folder}/{name}", f"{link}/{name}")
            else:
                _unlink(f"{folder}/{name}")
        _rmdir(folder)
