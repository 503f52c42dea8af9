"""The words and the variables with which a user's command starts."""

import os
from typing import NamedTuple

from launcher.config.placeholders import fill
from launcher.config.words import is_python, script_index
from launcher.runs import protocol, redirect
from launcher.runs.directory import Run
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


class Place(NamedTuple):
    """Where a task is. With --per-node, its `rank` is that of its node."""

    rank: int
    local_rank: int
    node_rank: int
    node: str


def words_for(command: tuple[str, ...], script: Script, run: Run, place: Place) -> list[str]:
    values = {
        "run": run.path,
        "code": run.code(),
        "nodes": script.nodes,
        "node_rank": place.node_rank,
        "ranks": script.ranks,
        "ranks_per_node": script.ranks_per_node,
        "master_addr": os.environ["MASTER_ADDR"],
        "master_port": os.environ["MASTER_PORT"],
    }
    words = [fill(word, values | script.values) for word in command]
    if (index := script_index(words)) is not None and (run.code() / redirect.ORIGINS).exists():
        original = os.path.realpath(os.path.join(script.folder, words[index]))
        words[index] = redirect.Redirect(str(run.code())).copy_of(original) or words[index]
    if script.python and is_python(words[0]) and os.sep not in words[0]:
        return [*through_shell(script.python), *words[1:]]
    return words


def set_variables(script: Script, run: Run, attempt: int, place: Place) -> None:
    variables: dict[str, object] = {
        "PWD": script.folder,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(run.code() / redirect.SITE), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED", 1),
        "NODE_RANK": place.node_rank,
        "GROUP_RANK": place.node_rank,
        "GROUP_WORLD_SIZE": script.nodes,
    }
    if script.per_node or (script.ranks == 1 and not script.is_a_range):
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
