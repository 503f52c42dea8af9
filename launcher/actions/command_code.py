"""Checks that a command's program and script exist, and finds the code that it runs."""

import functools
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher.config.interpreter import search_path
from launcher.config.placeholders import BUILT_IN, fill, names_in
from launcher.config.schema import Command, Config
from launcher.config.words import is_python, module_of, program_index, script_index
from launcher.errors import UserError, suggestion
from launcher.runs import importable, redirect
from launcher.runs.sources import Sources, is_apart


def check_command(config: Config, has_copy: bool = False) -> Iterator[str]:
    """Raises `UserError` for what is missing, and yields what cannot be known from here.

    A run that `has_copy` of the code no longer needs the original.
    """
    words, folder = _words_and_folder(config)
    site, is_local = config.slurm, config.resources.local
    program = words[program_index(words)]
    has_own_python = not is_local and site.python is not None
    in_container = not is_local and any(option.startswith("container") for option in site.srun)
    differs_there = in_container or (not is_local and bool(site.setup or {"PATH", "PYTHONPATH"} & site.env.keys()))
    if has_own_python and not (is_python(words[0]) and os.sep not in words[0]):
        yield f"slurm.python takes the place of a first word `python`, so {program} runs without it."
        has_own_python = False
    if not folder.is_dir():
        raise UserError(f"{folder}, where the command runs, is gone. If it has moved, set command.folder.")
    if has_copy:
        return
    if not has_own_python and not _which(program, folder):
        if not differs_there or (os.sep in program and not in_container):
            raise UserError(_why_it_cannot_start(program, folder))
        yield f"{program} is not found here. The run will fail unless the job's own environment has it."
    if (index := script_index(words)) not in (None, program_index(words)):
        yield from _check_script(words[index or 0], folder, may_be_elsewhere=in_container or has_own_python)
    elif (module := module_of(words)) and not (differs_there or has_own_python) and program_index(words) == 0:
        _check_module(module, _python_of(words, folder), folder)
    for word in words[1:]:
        name = word.rpartition("=")[2]
        is_config = name.endswith((".yaml", ".yml", ".toml", ".gin")) and not name.startswith((os.sep, ".."))
        if is_config and os.path.isfile(folder / name):
            yield f"{name} is read anew at each start. For the run's own copy, write {{code}}/{name}."


def command_sources(configs: Sequence[Config]) -> Sources:
    """The folder that the command runs in, its script's, and the editable packages that they name."""
    commands = list(dict.fromkeys(tuple(_words_and_folder(config)[0]) for config in configs))
    folder = _command(configs[0]).folder.resolve()
    scripts = list(dict.fromkeys(filter(None, (_own_script(words, folder) for words in commands))))
    sources = Sources()
    if scripts and not any(script.is_relative_to(folder) for script in scripts):
        sources.add_if_small(folder, ".")
    else:
        sources.add(folder, ".")
    for script in scripts:
        place = sources.place_for(script.parent)
        sources.add(script.parent, place)
        sources.add(script, f"{place}/{script.name}")
        if re.search(rb"PYTHONPATH=(?!.*\$\{?PYTHONPATH)", script.read_bytes()) and script.suffix != ".py":
            sources.remarks.append(f"{script.name} replaces PYTHONPATH, so edits reach the run. Keep $PYTHONPATH in it")
    for file in {file for config in configs for file in config.named_files()} - set(sources.files.values()):
        sources.add(file, file.name)
    text = " ".join(word for words in commands for word in words)
    if re.search(r"PYTHONPATH=(?!.*\$\{?PYTHONPATH)", text):
        sources.remarks.append("the command replaces PYTHONPATH, so edits may reach the run. Export it beforehand")
    sources.add_mentioned(_ask(_python_of(commands[0], folder), folder).get("editable", {}), text)
    sources.files[f"{redirect.SITE}/sitecustomize.py"] = Path(redirect.__file__)
    return sources


def _command(config: Config) -> Command:
    assert config.command
    return config.command


def _words_and_folder(config: Config) -> tuple[list[str], Path]:
    command = _command(config)
    return [fill(word, {"code": command.folder, **command.values}) for word in command.words], command.folder


def _which(program: str, folder: Path) -> str | None:
    return shutil.which(os.path.join(folder, program) if os.sep in program else program)


def _why_it_cannot_start(program: str, folder: Path) -> str:
    if re.match(r"\w+=", program):
        return f"No shell reads the command, so {program} is not a program. Write: -- env {program} ..."
    if " " in program and not os.path.exists(folder / program):
        return f"There is no program {program!r}. Give the command's words one by one, or as: -- bash -c '...'"
    if os.path.isfile(folder / program):
        fix = f"python {program}" if program.endswith(".py") else f"bash {program}"
        return f"{program} is not an executable program on the PATH. Write: -- {fix}"
    return f"There is no program {program!r}. Check its name and the PATH."


def _check_script(script: str, folder: Path, may_be_elsewhere: bool) -> Iterator[str]:
    path = folder / script
    if os.path.exists(path) or set(names_in(script)) & set(BUILT_IN):
        return
    if may_be_elsewhere and os.path.isabs(script):
        yield f"{script} is not found here. The run will fail unless its container has it."
        return
    near = [file.name for file in path.parent.glob(f"*{path.suffix or '.py'}")] if os.path.isdir(path.parent) else []
    hint = suggestion(path.name, near) if near else "Check its path."
    raise UserError(f"There is no script {script} in {folder}. {hint}")


def _check_module(module: str, python: str | None, folder: Path) -> None:
    top, path = module.partition(".")[0], folder.joinpath(*module.split("."))
    if (folder / top / "__init__.py").is_file():
        is_missing = not (path.is_dir() or any(path.parent.glob(f"{path.name}.*")))
    else:
        is_here = (folder / top).is_dir() or (folder / f"{top}.py").is_file()
        is_missing = not is_here and top in _ask(python, folder, top).get("missing", [])
    if is_missing:
        raise UserError(f"There is no module {module!r}, in {folder} or for {python}. Check its name, or install it.")


def _own_script(words: Sequence[str], folder: Path) -> Path | None:
    """None if the command runs something that is installed, or a binary."""
    if (index := script_index(words)) is None or not os.path.isfile(path := (folder / words[index]).resolve()):
        return None
    on_path = str(path.parent) in map(os.path.realpath, os.get_exec_path())
    if importable.is_installed(str(path)) or is_apart(path.parent.parent) or (on_path and path.parent != folder):
        return None
    with path.open("rb") as file:
        return path if index != program_index(words) or file.read(2) == b"#!" else None


def _python_of(words: Sequence[str], folder: Path) -> str | None:
    """The one that the command names, or else the one that a shell script or torchrun would most likely use."""
    program = words[program_index(words)]
    return _which(program, folder) if is_python(program) else shutil.which("python") or shutil.which("python3")


@functools.cache
def _ask(python: str | None, folder: Path, *modules: str) -> dict[str, Any]:
    """What `importable` prints under that Python; nothing if it cannot run it."""
    if python is None:
        return {}
    command = [python, "-B", importable.__file__, *modules]
    environment = os.environ | search_path()
    done = subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    return json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 and done.stdout else {}
