"""Checks that a command's program and script exist, and finds the code that it runs."""

import functools
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.config.interpreter import search_path
from launcher.config.placeholders import BUILT_IN, fill, names_in, unknown_names
from launcher.config.schema import Command, Config
from launcher.config.words import SHELLS, first_line_of, is_python, module_of, program_index, script_index
from launcher.errors import UserError, suggestion
from launcher.runs import importable
from launcher.runs.as_submitted import is_text
from launcher.runs.shell_text import ShellReader, as_line
from launcher.runs.sources import Sources, is_apart, project_of


def check_command(config: Config, has_copy: bool = False) -> Iterator[str]:
    """Raises `UserError` for what is missing, and yields what cannot be known from here.

    A run that `has_copy` of the code no longer needs the original.
    """
    assert config.command
    yield from _check_placeholders(config.command)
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


def command_sources(configs: Sequence[Config]) -> Sources:
    """The project that the command runs in, its script's folder, and the editable packages that they name."""
    commands = list(dict.fromkeys(tuple(_words_and_folder(config)[0]) for config in configs))
    folder = _words_and_folder(configs[0])[1].resolve()
    scripts = [_own_script(words, folder) for words in commands]
    sources = Sources(folder=folder)
    sources.has_links = any("code" in names_in(word) for each in configs if each.command for word in each.command.words)
    sources.add(project_of(folder), ".")
    for script in dict.fromkeys(filter(None, scripts)):
        if script not in sources.files.values() and (place := sources.place_for(script.parent)) != ".":
            sources.add(script.parent, place)
        sources.files.setdefault(sources.place_for(script), script)
    for file in {file for config in configs for file in config.named_files()}:
        if sources.files.get(sources.place_for(file)) != file or sources.place_for(file).startswith(".elsewhere"):
            sources.add(file, file.name)
    words = {word: None for command in commands for word in command}
    for path in (Path(os.path.abspath(folder / word.rpartition("=")[2])) for word in words):
        if (
            (place := sources.place_for(path)).startswith(".elsewhere")
            and is_text(path)
            and not importable.is_installed(str(path))
        ):
            sources.copies[str(path)] = place
            sources.listing.setdefault(os.path.dirname(place), (path.parent, []))[1].append(path.name)
            sources.add_texts({place: str(path)})
    sources.add_named(_ask(_python_of(commands[0], folder), folder).get("editable", {}), " ".join(words))
    _add_what_a_shell_reads(sources, [_shell_text(*each) for each in zip(commands, scripts, strict=True)], folder)
    return sources


def _shell_text(words: Sequence[str], script: Path | None) -> str:
    """The command as a shell would have it. Its own shell script comes from the copy, so that is given as text."""
    first = program_index(words)
    runs_it = first_line_of(script or shutil.which(words[first]) or "") if script_index(words) in (None, first) else []
    program = os.path.basename(runs_it[program_index(runs_it)] if runs_it else words[first])
    if script and program in SHELLS:
        arguments = words[(script_index(words) or 0) + 1 :]
        values = [*words[1:first], *(f"{number}={word}" for number, word in enumerate(arguments, 1))]
        return "\n".join([*values, script.read_text(errors="replace")])
    return as_line([program] if runs_it and is_python(program) else words)


def _add_what_a_shell_reads(sources: Sources, texts: list[str], folder: Path) -> None:
    others = {f"{at}/{name}": f"{path}/{name}" for at, (path, names) in sources.listing.items() for name in names}
    reader = ShellReader({place: str(path) for place, path in sources.files.items()}, others)
    for text in texts:
        reader.read(text, is_served=True)
    sources.add_texts({place: others[place] for place in reader.compared & others.keys()})
    sources.outputs = sorted(reader.outputs)
    written = {sources.place_for(Path(os.path.normpath(folder / path))) for path in reader.outputs}
    for place in written:
        sources.files.pop(place, None)
        with suppress(KeyError, ValueError):
            sources.listing[os.path.dirname(place) or "."][1].remove(os.path.basename(place))
    sources.compared = sorted(set(map(os.path.normpath, reader.compared)) - written)
    sources.scripts = sorted(set(map(os.path.normpath, reader.scripts)) - written)


def _words_and_folder(config: Config) -> tuple[list[str], Path]:
    command = config.command
    assert command
    return [fill(word, {"code": command.folder, **command.values}) for word in command.words], command.folder


def _check_placeholders(command: Command) -> Iterator[str]:
    """A command's words may have braces of their own, as in a line of Python, so those get only a warning."""
    known = [*BUILT_IN, *command.values]
    for name, near in unknown_names([command.resume_with or ""], [*known, "checkpoint"]).items():
        raise UserError(f"--resume-with: {{{name}}} is no placeholder. Did you mean {{{near or 'checkpoint'}}}?")
    for name, near in unknown_names(command.words, known).items():
        if near:
            yield f"{{{name}}} is no placeholder, so the command gets it as it is. Did you mean {{{near}}}?"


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
