"""A rank's Python that has started before its attempt, and is held until that attempt begins.

It runs the real command in the real order, so to the script it is a start whose imports took long. It is held before
the script's own code does anything but import and set variables, and before a library writes, connects, starts a
process or asks about a GPU. Wherever that is not enough it exits, and its keeper starts a fresh process.

A command's Python loads this file, and may have no launcher, so it uses the standard library alone. It imports little,
since the script may have modules with the names of Python's own.
"""

from __future__ import annotations

import _ast
import functools
import gc
import json
import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from stat import S_ISDIR
from types import FrameType, ModuleType
from typing import Any

ORDERS = "LAUNCHER_STANDBY"  # from the keeper, as JSON
NAME = b"standby"  # of the process while it is held
EXIT_UNFIT = 3
EXIT_WITHOUT = 10  # plus the index of a late import that the next standby is to leave alone

_LIBRARIES = (f"{os.path.dirname(os.__file__)}/", f"{os.path.dirname(os.path.dirname(__file__))}/", "<")
_FILE_HOOKS = os.path.join(os.path.dirname(__file__), "file_hooks.py")
_NO_COLLECTIONS = (10**9, 10, 10)
_GPU_CALLS = ("_lazy_init", "is_available", "device_count")
_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd")
_OUTWARD_EVENTS = ("os.", "socket.", "subprocess.", "shutil.", "sqlite3.", "_thread.start", "builtins.input")
_HARMLESS_EVENTS = ("os.putenv", "os.unsetenv", "os.walk", "socket.__new__", "socket.gethostname")
_IDLE_NODES = (_ast.Expr, _ast.Assign, _ast.Constant, _ast.Name, _ast.Attribute, _ast.Subscript, _ast.expr_context)
_READ_VARIABLE, _LIST_VARIABLES = os._Environ.__getitem__.__code__, os._Environ.__iter__.__code__


class Standby:
    def __init__(self, on_release: Callable[[], None] = lambda: None) -> None:
        orders, self._on_release = json.loads(os.environ[ORDERS]), on_release
        self._channel: int = orders["channel"]  # a socket to the keeper
        # The slow modules that the live rank has imported, with what it had changed by then.
        self._late_imports: dict[str, list[str]] = orders["late_imports"]
        self._folder = os.getcwd()
        self._read: dict[str, tuple[int, int] | None] = {}  # the files that have had a say so far
        self._made: list[str] = []  # its own temporary files
        self._libraries: set[str] = set()  # files whose functions need no second look
        self._early: _EarlyImport | None = None  # the one that is under way
        self._audit_hook = functools.partial(_or_exit, self._on_event)
        self._is_closed = False
        self._output, self._streams = os.memfd_create("output"), {number: os.dup(number) for number in (1, 2)}
        for number in self._streams:
            os.dup2(self._output, number)
        self._thresholds = gc.get_threshold()
        gc.set_threshold(*_NO_COLLECTIONS)  # which take a third of an import's time
        sys.addaudithook(self._audit_hook)
        del os.environ[ORDERS]

    def run_ahead(self) -> None:
        """Lets Python go on with the command, as far as nobody can tell."""
        if sys.gettrace():  # a debugger or a measure of coverage
            os._exit(EXIT_UNFIT)
        sys.settrace(self._on_call)

    def hold(self) -> None:
        """Makes the late imports too, and returns when the attempt begins."""
        imports = []
        for name in self._late_imports if not self._is_closed else ():
            if name not in sys.modules and _is_imported("torch") and _is_imported(name.partition(".")[0]):
                imports.append(sys.call_tracing(self._import_early, (name,)))
        for each in reversed(imports):
            each.hide()
        self._wait()

    def _wait(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        sys.settrace(None)
        self._audit_hook.__setstate__((slice, (), None, None))  # type: ignore[attr-defined]  # no hook can be removed
        if _has_opened_a_gpu():
            os._exit(EXIT_UNFIT)
        for folder in sys.path:
            self._on_listing(folder)
        for module in list(sys.modules.values()):
            if isinstance(module, ModuleType):
                self._note(object.__getattribute__(module, "__dict__").get("__file__"))  # which wakes no lazy module
        if gc.get_threshold() == _NO_COLLECTIONS:
            gc.set_threshold(*self._thresholds)
        gc.collect()  # or the first steps would
        name = _rename(NAME)
        _unmap_files()
        with open(self._channel, "r+b", buffering=0) as keeper:
            variables = keeper.readline()
            _rename(name)
            if not variables or os.getcwd() != self._folder:
                os._exit(EXIT_UNFIT)
            if changed := next((path for path, stamp in self._read.items() if _stamp(path) != stamp), None):
                os.write(self._streams[2], os.fsencode(f"--- launcher: {changed} has changed, so no standby is used\n"))
                os._exit(EXIT_UNFIT)
            keeper.write(b"\n")
        os.environ.update(json.loads(variables))
        self._show_output()
        self._on_release()

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if code.co_filename in self._libraries and code.co_name != "<module>":
            return None
        return _or_exit(self._look_at, frame)

    def _look_at(self, frame: FrameType) -> Any:
        code = frame.f_code
        if not _is_library(code.co_filename) or _is_script_in_library(frame):
            if code.co_name == "<module>" and not self._early:
                return functools.partial(_or_exit, self._on_own_line, _first_active_line(code.co_filename))
            self._stop()
        elif "/torch/cuda/" in code.co_filename:
            if code.co_name in _GPU_CALLS:
                self._stop()
        elif code.co_filename == _FILE_HOOKS:
            if code.co_name == "_stat":  # Python audits no such look at a file
                self._note(frame.f_locals["path"])
        elif code.co_filename != _READ_VARIABLE.co_filename:
            self._libraries.add(code.co_filename)
        elif code is _READ_VARIABLE and self._early:
            self._early.variables_read.add(frame.f_locals["key"])
        elif code is _LIST_VARIABLES and self._early:
            self._stop()
        return None

    def _on_own_line(self, active_line: float, frame: FrameType, event: str, argument: object) -> None:
        if event == "line" and frame.f_lineno >= active_line:
            self.hold()

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._on_open(arguments[0], arguments[2])
        elif event in ("os.listdir", "os.scandir"):
            self._on_listing(arguments[0])
        elif event == "sys.settrace" and sys._getframe(2).f_globals is not globals():  # which would end the watch
            os._exit(EXIT_UNFIT)
        elif event.startswith(_OUTWARD_EVENTS) and not self._is_harmless(event, arguments):
            self._stop()

    def _on_listing(self, folder: object) -> None:
        """A package that is installed later shows in its folder. The script's own folders also have its outputs."""
        if isinstance(folder, (str, os.PathLike)):
            path = os.path.abspath(folder)
            if _is_library(f"{path}/") or path not in map(os.path.abspath, [*sys.path, *sys.path_importer_cache]):
                self._note(f"{path}/")

    def _on_open(self, file: Any, flags: int) -> None:
        if isinstance(file, int) or (path := os.fsdecode(file)) == os.devnull or path in self._made:
            return
        if flags & os.O_EXCL:
            self._made.append(path)
        elif flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            self._stop()
        elif not path.endswith(".pyc"):
            self._note(path)

    def _is_harmless(self, event: str, arguments: tuple[Any, ...]) -> bool:
        if event == "os.mkdir":
            return os.path.isdir(arguments[0]) or os.path.basename(arguments[0]) == "__pycache__"
        if event in ("os.remove", "os.rename"):  # the second is how Python writes its bytecode
            return arguments[0] in self._made and (event == "os.remove" or str(arguments[1]).endswith(".pyc"))
        if event == "socket.bind":  # urllib3 tries whether there is IPv6
            return arguments[1][1:2] == (0,)
        return event in _HARMLESS_EVENTS

    def _stop(self) -> None:
        """An import that is out of its turn could not go on later."""
        if self._early:
            os._exit(EXIT_WITHOUT + list(self._late_imports).index(self._early.name))
        self._wait()

    def _import_early(self, name: str) -> _EarlyImport:
        self._early = early = _EarlyImport(name)
        sys.settrace(self._on_call)
        try:
            import_module(name)
        except Exception:
            self._stop()
        sys.settrace(None)
        if early.depends_on(self._late_imports[name]):
            self._stop()
        self._early = None
        return early

    def _note(self, path: object) -> None:
        if isinstance(path, (str, os.PathLike)):
            text = os.fsdecode(path)
            if text not in self._read and text not in self._made and not text.startswith(("/proc/", "/sys/", "/dev/")):
                self._read[text] = _stamp(text)

    def _show_output(self) -> None:
        for number, stream in self._streams.items():
            os.dup2(stream, number)
            os.close(stream)
        with open(self._output, "rb") as output:
            output.seek(0)
            os.write(2, output.read())


class _EarlyImport:
    """A module that is imported out of its turn. It is kept back until that comes, with what it has changed."""

    def __init__(self, name: str) -> None:
        self.name, self.variables_read = name, set[str]()
        self._modules_before = set(sys.modules)
        self._package = vars(sys.modules[name.partition(".")[0]])
        self._names_before, self._variables_before = dict(self._package), dict(os.environ)

    def depends_on(self, changes: list[str]) -> bool:
        """They are the names of variables, and the folders that are new on `sys.path`."""
        folders = [each for each in changes if os.path.isabs(each)]
        packages = {name.partition(".")[0] for name in sys.modules} - self._modules_before
        return bool(self.variables_read & {*changes}) or any(PathFinder.find_spec(each, folders) for each in packages)

    def hide(self) -> None:
        parent, _, last = self.name.rpartition(".")
        self._module, before = sys.modules.pop(self.name), self._variables_before
        self._spec = self._module.__spec__
        del vars(sys.modules[parent])[last]
        self._names = {
            name: self._package[name] for name, old in self._names_before.items() if self._package[name] is not old
        }
        self._package.update(self._names_before)
        self._variables = {name: value for name, value in os.environ.items() if before.get(name) != value}
        for name in self._variables:
            del os.environ[name]
        os.environ.update({name: before[name] for name in self._variables if name in before})
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == self.name else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        for name in self.variables_read:
            if os.environ.get(name) != self._variables_before.get(name):  # unlike the last attempt
                os.write(2, f"launcher: the script has set {name}, so it needs a fresh process.\n".encode())
                os._exit(EXIT_UNFIT)
        module.__spec__ = self._spec
        sys.meta_path.remove(self)
        os.environ.update(self._variables)
        self._package.update(
            {name: new for name, new in self._names.items() if self._package[name] is self._names_before[name]}
        )


def _or_exit(function: Callable[..., Any], *arguments: object) -> Any:
    """An exception would end the watch, and the script might catch it and go on."""
    try:
        return function(*arguments)
    except BaseException:
        os._exit(EXIT_UNFIT)


def _is_library(file: str) -> bool:
    return "-packages/" in file or file.startswith(_LIBRARIES)


def _is_script_in_library(frame: FrameType) -> bool:
    """As with `python -m` and `python -c`. The `-c` of our sitecustomize only runs the script."""
    is_main = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
    return is_main and frame.f_code.co_names != ("__import__", "run_script")


def _is_imported(name: str) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return spec is not None and not getattr(spec, "_initializing", False)


def _first_active_line(file: str) -> float:
    """Where the first statement begins that may do more than import and set variables."""
    try:
        with open(file, "rb") as source:
            module: Any = compile(source.read(), file, "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)
    except (OSError, SyntaxError, ValueError):
        return 0
    active = [each for each in module.body if not _is_idle(each)]
    starts = (each.lineno for statement in active for each in [statement, *getattr(statement, "decorator_list", ())])
    return min(starts, default=float("inf"))


def _is_idle(node: object) -> bool:
    if isinstance(node, list):
        return all(map(_is_idle, node))
    if isinstance(node, _ast.Call):
        return _dotted(node.func) in ("os.environ.get", "os.environ.setdefault") and _is_idle(node.args + node.keywords)
    if isinstance(node, _ast.AST) and not isinstance(node, (_ast.Import, _ast.ImportFrom)):
        return isinstance(node, _IDLE_NODES) and _is_idle([getattr(node, field, None) for field in node._fields])
    return True


def _dotted(node: object) -> str:
    return f"{_dotted(node.value)}.{node.attr}" if isinstance(node, _ast.Attribute) else getattr(node, "id", "")


def _stamp(path: str) -> tuple[int, int] | None:
    """Of a folder, what is in it counts only if the path ends with a slash."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (0, 0) if S_ISDIR(status.st_mode) and not path.endswith("/") else (status.st_size, status.st_mtime_ns)


def _has_opened_a_gpu() -> bool:
    """As a library may without torch."""
    return any(os.path.realpath(each.path).startswith(_GPU_DEVICES) for each in os.scandir("/proc/self/fd"))


def _rename(name: bytes) -> bytes:
    """Returns the name that the process had."""
    with open("/proc/self/comm", "rb") as file:
        earlier = file.read().rstrip(b"\n")
    with open("/proc/self/comm", "wb") as file:
        file.write(name)
    return earlier


def _unmap_files() -> None:
    """Lets go of the libraries' unchanged pages, or they would count less for the live rank, and again for the job."""
    if (ctypes := sys.modules.get("ctypes")) is None:
        return
    with open("/proc/self/smaps", errors="replace") as file:
        lines = [line.split() for line in file if line.startswith("Anonymous:") or "-" in line.partition(" ")[0]]
    advise, dont_need = ctypes.CDLL(None).madvise, 4
    for (span, mode, *rest), (_, changed_kilobytes, _) in zip(lines[::2], lines[1::2], strict=True):
        if mode in ("r--p", "r-xp") and changed_kilobytes == "0" and rest[2] != "0":  # the last is the inode
            start, end = (int(address, 16) for address in span.split("-"))
            advise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), dont_need)
