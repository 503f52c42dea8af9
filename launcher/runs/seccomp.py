"""Has Linux hold back a program's calls that change files or resolve paths, until another process has seen them.

See seccomp_unotify(2). It needs no privileges, and an `open` that only reads a file is not held back.
"""

import ctypes
import errno
import fcntl
import os
import select
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

# `write` changes or moves what the path leads to, and `replace` empties it first. `name` makes or removes only the last
# name. `enter` takes a folder to work in, and `browse` opens one to list it; later paths may be relative to either.
Use = Literal["write", "replace", "name", "enter", "browse", "resolve", "run"]


class Access(NamedTuple):
    use: Use
    start: str  # the real folder that the path is relative to
    path: str


# Each call's number on x86-64 and on ARM64, and its uses by the index of the argument that has the path.
_CALLS: dict[str, tuple[int, int | None, dict[int, Use]]] = {
    "open": (2, None, {0: "write"}),
    "openat": (257, 56, {1: "write"}),
    "creat": (85, None, {0: "replace"}),
    "truncate": (76, 45, {0: "write"}),
    "chdir": (80, 49, {0: "enter"}),
    "mkdir": (83, None, {0: "write"}),
    "mkdirat": (258, 34, {1: "write"}),
    "mknod": (133, None, {0: "name"}),
    "mknodat": (259, 33, {1: "name"}),
    "rmdir": (84, None, {0: "write"}),
    "unlink": (87, None, {0: "name"}),
    "unlinkat": (263, 35, {1: "name"}),
    "rename": (82, None, {0: "write", 1: "name"}),
    "renameat": (264, 38, {1: "write", 3: "name"}),
    "renameat2": (316, 276, {1: "write", 3: "name"}),
    "link": (86, None, {1: "name"}),
    "linkat": (265, 37, {3: "name"}),
    "symlink": (88, None, {1: "name"}),
    "symlinkat": (266, 36, {2: "name"}),
    "readlink": (89, None, {0: "resolve"}),
    "readlinkat": (267, 78, {1: "resolve"}),
    "execve": (59, 221, {0: "run"}),
}
# These hide their arguments from a filter. A program that is told that the kernel lacks them uses the others.
_OPENAT2, _IO_URING_SETUP = 437, 425
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}  # column, AUDIT_ARCH, seccomp's number
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# From linux/filter.h, seccomp.h, prctl.h and fcntl.h.
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_OFFSET, _ARCH_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_SET_MODE_FILTER, _SPEC_ALLOW, _NEW_LISTENER, _TSYNC_ESRCH, _WAIT_KILLABLE = 1, 4, 8, 16, 32
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTICE, _REPLY = struct.Struct("=QI4xi12x6Q"), struct.Struct("=QqiI")
_PR_SET_NO_NEW_PRIVS, _AT_FDCWD, _PATH_MAX = 38, -100, 4096


def hold_calls() -> int:
    """For this process and all that it starts. Returns the descriptor for `answer_calls`, or raises `OSError`."""
    if (machine := os.uname().machine) not in _MACHINES:
        raise OSError(errno.ENOSYS, f"{machine} is not supported")
    libc, (_, arch, seccomp) = ctypes.CDLL(None, use_errno=True), _MACHINES[machine]
    lines = [struct.pack("=HBBI", *line) for line in _filter(arch)]
    code = ctypes.create_string_buffer(b"".join(lines))
    program = struct.pack("HP", len(lines), ctypes.addressof(code))
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    flags = _SPEC_ALLOW | _NEW_LISTENER | _TSYNC_ESRCH  # a kernel that knows the last can also let a call go on
    for newer in (_WAIT_KILLABLE, 0):
        if (listener := libc.syscall(seccomp, _SET_MODE_FILTER, flags | newer, program)) >= 0:
            return listener
    raise OSError(ctypes.get_errno(), f"seccomp: {os.strerror(ctypes.get_errno())}")


def answer_calls(listener: int, look: Callable[[Access], None]) -> None:
    """Until those processes have ended. A call fails with the `OSError` that `look` raises, or else goes on."""
    names, poller = _names_by_number(), select.poll()
    poller.register(listener, select.POLLIN)
    while poller.poll()[0][1] & select.POLLIN:
        with suppress(FileNotFoundError):  # the caller has been killed, or will call again after a signal
            notice = fcntl.ioctl(listener, _RECEIVE, bytes(_NOTICE.size))
            identity, thread, number, *arguments = _NOTICE.unpack(notice)
            try:
                for access in _accesses(thread, names[number], arguments):
                    look(access)
                reply = _REPLY.pack(identity, 0, 0, _CONTINUE)
            except OSError as error:
                reply = _REPLY.pack(identity, 0, -(error.errno or errno.EIO), 0)
            fcntl.ioctl(listener, _SEND, reply)
    os.close(listener)


def _names_by_number() -> dict[object, str]:
    column = _MACHINES[os.uname().machine][0]
    return {call[column]: name for name, call in _CALLS.items() if call[column] is not None}


def _filter(arch: int) -> Iterator[tuple[object, ...]]:
    """Each line has an operation, the lines to skip if it is true and if it is false, and a value."""
    allow, notify = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)
    yield from [(_LOAD, 0, 0, _ARCH_OFFSET), (_IF_EQUAL, 1, 0, arch), allow, (_LOAD, 0, 0, _NUMBER_OFFSET)]
    for number, name in _names_by_number().items():
        body = [notify]
        if name.startswith("open"):
            flags = _ARGUMENTS_OFFSET + 8 * (min(_CALLS[name][2]) + 1)
            body = [(_LOAD, 0, 0, flags), (_IF_ANY_BIT, 0, 1, _WRITING | os.O_DIRECTORY), notify, allow]
        yield from [(_IF_EQUAL, 0, len(body), number), *body]
    for number in (_OPENAT2, _IO_URING_SETUP):
        yield from [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    yield allow


def _accesses(thread: int, name: str, arguments: list[int]) -> list[Access]:
    """Nothing for a call with bad arguments, or of a process that hides its memory, as a key agent does."""
    found = []
    with suppress(OSError, OverflowError), open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        for index, use in _CALLS[name][2].items():
            path = os.fsdecode(os.pread(memory.fileno(), _PATH_MAX, arguments[index]).partition(b"\0")[0])
            is_at = name.endswith(("at", "at2")) and name != "creat"
            folder = ctypes.c_int(arguments[index - 1]).value if is_at else _AT_FDCWD
            start = "cwd" if folder == _AT_FDCWD else f"fd/{folder}"
            start = "/" if path.startswith("/") else os.readlink(f"/proc/{thread}/{start}")
            found.append(Access(_use_of_open(arguments[index + 1]) if name.startswith("open") else use, start, path))
    return found


def _use_of_open(flags: int) -> Use:
    if flags & _WRITING:
        return "replace" if flags & os.O_CREAT and flags & os.O_TRUNC else "write"
    return "enter" if flags & os.O_PATH else "browse"
