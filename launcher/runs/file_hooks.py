"""Stands between a command's Python and its files, for `as_submitted` and `links`.

It wraps functions, since an audit hook would also run at each `id()`, and inside torch.compile. A command's Python
loads this file, and may be an old one without launcher, so it uses the standard library alone.
"""

from __future__ import annotations

import builtins
import functools
import io
import os
import sys
import time
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any

from . import links
from .as_submitted import MODULES, AsSubmitted, advice
from .redirect import FILES
from .shell_text import ShellReader, as_line

CLOCK_SECONDS = 0.01  # a file's time is taken from a coarser clock

_SITE = os.path.join(os.path.dirname(__file__), "site")
_IS_CHECKED = "LAUNCHER_SCRIPTS_CHECKED"  # by a Python above this one
_LIBRARIES = {"shutil", "subprocess", "torch.serialization", "safetensors.torch"}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def _with_hooks(python_path: Any) -> str:
    """So that a Python which the script starts has these hooks too."""
    folders = os.fsdecode(python_path).split(os.pathsep) if python_path else []
    return os.pathsep.join(folders if _SITE in folders else [_SITE, *folders])


class _Wrapper:
    """Unlike a function, and like a built-in one, it does not become a method in a class."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._inner, self._around = getattr(owner, name), around
        functools.update_wrapper(self, self._inner, updated=())
        self.__module__, self._name = owner.__name__, name
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if self._inner in able:
                able.add(self)
        setattr(owner, name, self)

    def __call__(self, *args: Any, **options: Any) -> Any:
        try:
            return self._around(self._inner, *args, **options)
        except OSError as error:
            error.__traceback__ = None  # so that it ends at the script's own line
            raise

    def __reduce__(self) -> str:
        return self._name


class FileHooks:
    def __init__(self, submitted: AsSubmitted, run: str, has_own_folder: bool) -> None:
        self.submitted, self.run, self.has_own_folder = submitted, run, has_own_folder
        self._served: set[str | None] = set()  # the copies that were read in place of their files
        self._variables = {name: os.environ[name] for name in (FILES, "LAUNCHER_ATTEMPT") if name in os.environ}

    def install(self) -> None:
        if not (self.has_own_folder or os.environ.get(_IS_CHECKED)):  # a shell reads a script only when it gets there
            for place in self.submitted.scripts:
                os.environ[_IS_CHECKED] = "1"
                self._stop_if_changed(self.submitted.path_of(place))
        _Wrapper(builtins, "open", self._open)
        io.open = builtins.open
        _Wrapper(io, "open_code", self._read)
        _Wrapper(os, "open", self._os_open)
        _Wrapper(os, "stat", self._stat)
        _Wrapper(os, "system", self._system)
        _Wrapper(os, "putenv", self._putenv)
        for name in ("listdir", "scandir"):
            _Wrapper(os, name, self._list)
        for name in ("rename", "replace"):
            _Wrapper(os, name, self._move)
        for name in ("remove", "unlink", "rmdir"):
            _Wrapper(os, name, self._remove)
        if self.has_own_folder:
            _Wrapper(os, "mkdir", self._enter_or_make)
            _Wrapper(os, "chdir", self._enter_or_make)
            _Wrapper(os.path, "realpath", self._realpath)
        self._hook_imports()

    def _hook_imports(self) -> None:
        get_code = SourceFileLoader.get_code

        def code_as_submitted(loader: SourceFileLoader, name: str) -> Any:
            if copy := self.submitted.copy_if_edited(loader.path):
                return loader.source_to_code(loader.get_data(copy), loader.path)
            return get_code(loader, name)

        SourceFileLoader.get_code = code_as_submitted  # type: ignore[assignment, method-assign]
        for finder in (self.submitted, self):
            sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
        for name in sys.modules.keys() & _LIBRARIES:
            self._hook_library(name, sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        """Hooks a library as soon as it has been imported."""
        if name not in _LIBRARIES or not (spec := PathFinder.find_spec(name, path)) or not spec.loader:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module: Any) -> None:
            execute(module)
            self._hook_library(name, module)

        spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec

    def _hook_library(self, name: str, module: Any) -> None:
        if name == "shutil":
            _Wrapper(module, "rmtree", self._remove)
        elif name == "subprocess":
            self._hook_processes(module.Popen)
        elif name == "torch.serialization" and self.has_own_folder:  # these two open their files in compiled code
            _Wrapper(module, "save", self._save)
        elif name == "safetensors.torch" and self.has_own_folder:
            _Wrapper(module, "save_file", self._save)

    def _hook_processes(self, popen: Any) -> None:
        begin, wait = popen.__init__, popen.wait

        @functools.wraps(begin)
        def checked_begin(process: Any, args: Any, *rest: Any, **options: Any) -> None:
            process.launcher_start = time.time()
            if options.get("env") is not None:
                given = {os.fsdecode(name): value for name, value in options["env"].items()}
                options["env"] = {**self._variables, **given, "PYTHONPATH": _with_hooks(given.get("PYTHONPATH", ""))}
            begin(process, self._checked(args, options.get("cwd")), *rest, **options)

        @functools.wraps(wait)
        def noted_wait(process: Any, *args: Any, **options: Any) -> int:
            code = wait(process, *args, **options)
            self._has_run_since(vars(process).pop("launcher_start", None))
            return code

        popen.__init__, popen.wait = checked_begin, noted_wait

    def _putenv(self, inner: Any, name: Any, value: Any) -> Any:
        return inner(name, _with_hooks(value) if os.fsdecode(name) == "PYTHONPATH" else value)

    def _system(self, inner: Any, command: Any) -> Any:
        start = time.time()
        code = inner(self._checked(command))
        self._has_run_since(start)
        return code

    def _has_run_since(self, start: float | None) -> None:
        """What changed while the script waited for a program is that program's work."""
        if start is not None:
            self.submitted.spans.append((start - CLOCK_SECONDS, time.time()))

    def _before_write(self, path: Any, keep_content: bool = False) -> None:
        if isinstance(path, (str, bytes, os.PathLike)):
            if self._served and self.submitted.copy_to_read(path) in self._served and os.access(path, os.F_OK):
                self._stop_if_changed(path)  # or what somebody else has written there would be lost
            self.submitted.note_write(path)
            self._make_own(path, keep_content)

    def _make_own(self, path: Any, keep_content: bool = True) -> None:
        """First as it is given, since `link/..` is the project until the link has given way."""
        whole = path if os.path.isabs(path := os.fsdecode(path)) else f"{os.getcwd()}/{path}"
        for each in dict.fromkeys([whole, os.path.normpath(whole)]):
            links.make_own(each, self.run, keep_content)

    def _open(self, inner: Any, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if set(mode) <= set("rbtU"):
            return self._read(inner, file, mode, *args, **options)
        self._before_write(file, keep_content="w" not in mode)
        return inner(file, mode, *args, **options)

    def _read(self, inner: Any, path: Any, *args: Any, **options: Any) -> Any:
        if copy := self.submitted.copy_to_read(path):
            self._served.add(copy)
        elif self.submitted.is_edited_without_a_copy(path) and not self.submitted.is_compared(path):
            self._stop_if_changed(path)
        return inner(copy or path, *args, **options)

    def _os_open(self, inner: Any, path: Any, flags: int, *args: Any, **options: Any) -> Any:
        if options.get("dir_fd") is None:
            if not flags & _WRITING:
                return self._read(inner, path, flags, *args, **options)
            self._before_write(path, keep_content=not flags & os.O_TRUNC)
        return inner(path, flags, *args, **options)

    def _stat(self, inner: Any, path: Any, **options: Any) -> Any:
        copy = None if options.get("dir_fd") is not None else self.submitted.copy_to_read(path)
        return inner(copy or path, **options)

    def _list(self, inner: Any, path: Any = ".") -> Any:
        """A file that has been removed since would be missing, as from `glob("conf/*")`."""
        folder = self.submitted.place_of(path)
        for place in self.submitted.files if folder else ():
            if os.path.dirname(place) == folder and not place.endswith(MODULES):
                file = os.path.join(os.fsdecode(path), os.path.basename(place))
                if not os.access(file, os.F_OK) and not self.submitted.is_compared(file):
                    self._stop_if_changed(file)
        return inner(path)

    def _move(self, inner: Any, src: Any, dst: Any, **options: Any) -> Any:
        if not any(options.values()):
            self._before_write(src, keep_content=True)
            self._before_write(dst)
        return inner(src, dst, **options)

    def _remove(self, inner: Any, path: Any, *args: Any, **options: Any) -> Any:
        if options.get("dir_fd") is None:
            self.submitted.note_write(path)
            self._make_own(path if os.path.isdir(path) else os.path.dirname(path))
        return inner(path, *args, **options)

    def _enter_or_make(self, inner: Any, path: Any, *args: Any, **options: Any) -> Any:
        """A script that makes or enters a folder is about to write there, perhaps from compiled code."""
        if options.get("dir_fd") is None and not isinstance(path, int):
            self._make_own(path)
        return inner(path, *args, **options)

    def _save(self, inner: Any, *args: Any, **options: Any) -> Any:
        self._before_write(args[1] if len(args) > 1 else options.get("f", options.get("filename")))
        return inner(*args, **options)

    def _realpath(self, inner: Any, filename: Any, **options: Any) -> Any:
        """It follows no link of launcher's, or a write to the result would leave the run's folder."""
        real, whole = inner(filename, **options), os.path.abspath(filename)
        return whole if links.first_link(os.fsdecode(whole), self.run) else real

    def _checked(self, command: Any, folder: Any = None) -> Any:
        """Refuses to hand an edited file to a program other than Python, which would read it as it is now."""
        is_a_line = isinstance(command, (str, bytes, os.PathLike))
        text = os.fsdecode(command) if is_a_line else as_line(list(map(os.fsdecode, command := list(command))))
        originals = {place: self.submitted.path_of(place) for place in self.submitted.files}
        (reader := ShellReader({} if self.has_own_folder else originals, {})).read(text)
        for path in (*reader.outputs, "") if self.has_own_folder else ():
            self._make_own(os.path.join(os.fsdecode(folder or ""), path))
        for place in reader.compared:
            self._stop_if_changed(originals[place])
        for path in (os.path.join(os.fsdecode(folder or ""), word) for word in text.split()):
            if self.submitted.is_edited_without_a_copy(path):
                self._stop_if_changed(path)
        return command

    def _stop_if_changed(self, path: Any) -> None:
        """Without an exception, which the script might catch."""
        if self.submitted.has_changed(path):
            print(advice(os.fsdecode(path)), file=sys.stderr, flush=True)
            os._exit(1)
