"""Keeps every program of a run that has a folder of its own from writing through that folder's links.

The kernel shows the keeper each write before it is made. A link on its way gives way. If the program has followed the
link beforehand, so that the path is now the project's, the write is refused.
"""

import errno
import os
import socket
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress

from launcher.errors import UserError
from launcher.runs import links
from launcher.runs.directory import Run
from launcher.runs.seccomp import Access, answer_calls, hold_calls

SWITCH = "LAUNCHER_LINK_GUARD"  # 0 turns it off

_PROBE = "/launcher-link-guard"  # the guard answers for this path with an error that no file system gives
_MAX_LINKS = 40  # in one path, as for the kernel
_WITHOUT = f"With {SWITCH}=0 it runs unguarded, and then only Python's own writes are kept from the project's files."


class LinkGuard:
    """Made in the keeper, since only an ancestor is sure to be allowed to read a process's memory."""

    def __init__(self, run: Run) -> None:
        self._top = str(run.path)
        self._is_on = run.folder_link.is_symlink() and os.environ.get(SWITCH) != "0"
        self._resolved: set[str] = set()  # the targets whose real paths a program has asked for
        self._opened: set[str] = set()  # the targets in which a program has opened a folder
        self._said: set[str] = set()
        if self._is_on:
            self._keepers_end, self._ranks_end = socket.socketpair()
            threading.Thread(target=self._accept, daemon=True).start()

    def enter(self) -> None:
        """In the forked process that is about to become the command. Raises `UserError`."""
        if not self._is_on:
            return
        try:
            socket.send_fds(self._ranks_end, [b"."], [listener := hold_calls()])
            os.close(listener)
            os.readlink(_PROBE)
        except OSError as error:
            if error.errno != errno.EALREADY:
                why = "no process may read another's memory" if error.filename else error.strerror
                raise UserError(
                    f"This machine cannot keep the run from writing through its links to the project ({why}). "
                    f"That takes Linux 5.7 or later. {_WITHOUT}"
                ) from None

    def _accept(self) -> None:
        while True:
            listener = socket.recv_fds(self._keepers_end, 1, 1)[1][0]
            threading.Thread(target=answer_calls, args=(listener, self._look), daemon=True).start()

    def _look(self, access: Access) -> None:
        use, start, path = access
        if path == _PROBE:
            raise OSError(errno.EALREADY, path)
        if use == "run":
            self._explain_setuid(os.path.join(start, path))
        elif use == "resolve":
            if not path.startswith(links.UNSEEN) and self._is_ours(link := os.path.normpath(os.path.join(start, path))):
                self._resolved.add(os.path.realpath(link))
        elif use == "browse":
            self._opened.update(map(os.path.realpath, filter(self._is_ours, _steps(start, path))))
        else:
            self._before_write(access)

    def _before_write(self, access: Access) -> None:
        use, start, path = access
        folder, name = os.path.split(path.rstrip("/")) if use == "name" else (path, "")
        place = start
        for place in _steps(start, folder):
            if self._is_ours(place) and not place.endswith("/.git"):  # git takes none with links for a repository
                links.make_own(place, self._top, keep_content=use != "replace")
        place = os.path.join(place, name).rstrip("/")
        if use == "enter" or _is_within(place, {self._top}) or "/.git/" in place:
            return
        if _is_within(place, self._resolved) or (_is_within(start, self._opened) and _is_within(place, self._opened)):
            self._say(
                f"{place} is not the run's own, and was reached through a link, so it may not be written. "
                "Have the program write below {run}, or move that out of the project."
            )
            raise PermissionError(errno.EACCES, place)

    def _is_ours(self, place: str) -> bool:
        return _is_within(place, {self._top}) and links.target_of(place) is not None

    def _explain_setuid(self, program: str) -> None:
        with suppress(OSError):
            if os.stat(program).st_mode & stat.S_ISUID:
                self._say(f"{program} gets no privileges in a run that has a folder of its own. {_WITHOUT}")

    def _say(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            os.write(2, os.fsencode(f"launcher: {line}\n"))


def _steps(start: str, path: str) -> Iterator[str]:
    """Each place that the kernel passes on its way. A link is followed if it is still one after it was given."""
    place, names, followed = start, path.split("/")[::-1], 0
    while names and followed < _MAX_LINKS:
        yield (place := os.path.normpath(os.path.join(place, names.pop())))
        with suppress(OSError):
            target = os.readlink(place)
            names += target.split("/")[::-1]
            place, followed = "/" if target.startswith("/") else os.path.dirname(place), followed + 1


def _is_within(place: str, folders: set[str]) -> bool:
    while place and place not in folders:
        place = place.rpartition("/")[0]
    return bool(place)
