"""The words and the variables with which a user's command starts."""

import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from launcher.config.placeholders import fill
from launcher.config.words import SHELLS, first_line_of, is_python, program_index, script_index
from launcher.runs import protocol, redirect, workspace
from launcher.runs.directory import LAUNCHER_COPY, Run
from launcher.supervisor.program import Script, through_shell

# With --per-node these are for the command's own launcher to set. One process has none, as under plain Python.
_RANK_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "TORCHELASTIC_RUN_ID",
    protocol.RANK,
    protocol.RANKS,
)
_SITE = Path(redirect.__file__).with_name("site")
_PATH = "LAUNCHER_PYTHONPATH"  # what must stay on the PYTHONPATH of a command that sets its own


class Place(NamedTuple):
    """Where a task is. With --per-node, its `rank` is that of its node."""

    rank: int
    local_rank: int
    node_rank: int
    node: str


def words_for(command: tuple[str, ...], script: Script, run: Run, place: Place) -> list[str]:
    values = {
        "run": run.path,
        "code": workspace.copy_of_folder(run),
        "nodes": script.nodes,
        "node_rank": place.node_rank,
        "ranks": script.ranks,
        "ranks_per_node": script.ranks_per_node,
        "master_addr": os.environ["MASTER_ADDR"],
        "master_port": os.environ["MASTER_PORT"],
    }
    words = [fill(word, values | script.values) for word in command]
    if files := workspace.files_of(run):
        files.refuse_changes()
        words = _with_submitted_shell_text(words, files, script.folder)
    if script.python and is_python(words[0]) and os.sep not in words[0]:
        return [*through_shell(script.python), *words[1:]]
    return words


def _with_submitted_shell_text(words: list[str], files: workspace.Files, folder: str) -> list[str]:
    """Has a shell read the copy of its script under the original's name, and keeps our entries on the PYTHONPATH."""
    first, index = program_index(words), script_index(words)
    words = [
        *(word.replace("PYTHONPATH=", f"PYTHONPATH={os.environ[_PATH]}:", 1) for word in words[:first]),
        *words[first:],
    ]
    is_a_shell = os.path.basename(words[first]) in SHELLS
    if index is None:
        return [*words[:first], *map(_keeping_our_path, words[first:])] if is_a_shell else words
    if (copy := files.copy_of(os.path.join(folder, words[index]))) is None:
        return words
    if files.marks is None:
        return [*words[:index], copy, *words[index + 1 :]]
    shell = words[first:index] if index > first else first_line_of(copy)
    if not shell or os.path.basename(shell[program_index(shell)]) not in SHELLS:
        return words
    text = _keeping_our_path(os.fsdecode(Path(copy).read_bytes()))
    with tempfile.TemporaryFile() as file:
        file.write(os.fsencode(re.sub(r"\$(\{?)BASH_SOURCE\b(?:\[0\])?", r"$\g<1>0", text)))
        os.set_inheritable(number := os.dup(file.fileno()), True)
    return [*words[:first], *shell, "-c", f'eval "$(cat /dev/fd/{number})"', *words[index:]]


def _keeping_our_path(shell_text: str) -> str:
    return re.sub(r"(?<![\w{])PYTHONPATH=", f'PYTHONPATH="${_PATH}":', shell_text)


def set_variables(script: Script, run: Run, attempt: int, place: Place) -> None:
    copies = [folder for folder in _SITE.parents if folder.name.startswith(LAUNCHER_COPY)]
    variables: dict[str, object] = {
        _PATH: os.pathsep.join(map(str, [_SITE, *copies[:1]])),
        "PWD": script.folder,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED", 1),
        "NODE_RANK": place.node_rank,
        "GROUP_RANK": place.node_rank,
        "GROUP_WORLD_SIZE": script.nodes,
    }
    if files := workspace.files_of(run):
        variables[redirect.FILES] = files.as_variable()
    if script.per_node or (script.ranks == 1 and not script.is_distributed):
        for name in _RANK_VARIABLES:
            os.environ.pop(name, None)
    else:
        variables |= {
            "RANK": place.rank,
            "LOCAL_RANK": place.local_rank,
            "WORLD_SIZE": script.ranks,
            "LOCAL_WORLD_SIZE": script.ranks_per_node,
            "ROLE_NAME": "default",
            "ROLE_RANK": place.rank,
            "ROLE_WORLD_SIZE": script.ranks,
            "TORCHELASTIC_RUN_ID": run.identity(),
            "TORCHELASTIC_RESTART_COUNT": attempt - 1,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "TORCHELASTIC_USE_AGENT_STORE": False,  # rank 0 serves the store, even if torchrun has started launcher
        }
    os.environ.update({name: str(value) for name, value in variables.items()})
