"""The one place that knows the checkpoints of earlier releases. It turns them into today's as they are read."""

import marshal
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from launcher.core.nested import TYPE, to_bytes
from launcher.errors import UserError

FORMAT = 3
JOB = "a Job"  # a checkpoint's `kind`

Checkpoint = dict[str, Any]  # in the plain form


def upgraded(saved: Checkpoint) -> Checkpoint:
    if saved["format"] == FORMAT:
        return saved
    return (_of_a_script(saved) if "kind" in saved else _of_a_job(saved)) | {"format": FORMAT}


def _metrics(sums: Any, values: Any, ended: Any) -> Checkpoint:
    means = {name: tuple(each) for name, each in sums.items()}
    return {"open": {"means": means, "arriving": [], "values": values}, "ended": ended}


def _of_a_job(old: Checkpoint) -> Checkpoint:
    saved, loop, settings = _with_later_keys(old), dict(old["loop"]), old["config"]["checkpoint"]
    sums, values = loop.pop("unlogged_sums"), loop.pop("unlogged_values")
    if saved.pop("line_is_due", False) or loop["validation_due"]:
        metrics = _metrics(sums, {}, {old["step"]: ({}, values)})
    else:
        metrics = _metrics(sums, values, {})
    best = {
        "goal": [settings["best"], settings["best_mode"]],
        "step": loop.pop("best_step"),
        "value": loop.pop("best_value"),
    }
    del loop["step"]
    for index in saved["averages"]:
        # Buffers of whole numbers stood in the average as they were, and their own averages were kept aside.
        state = saved["callbacks"][index]
        unused = state.pop("unused", {})
        state |= {"average": state["average"] | unused, "buffers": list(unused)}
    own_metrics = [(("metrics",), _metrics({}, {}, {}))]
    differences = [[*own, *own_metrics] if rank else own for rank, own in enumerate(saved["rank_differences"])]
    return saved | {"kind": JOB, "loop": loop, "best": best, "metrics": metrics, "rank_differences": differences}


def _with_later_keys(old: Checkpoint) -> Checkpoint:
    """The first release saved less."""
    if "parameters" in old:
        return dict(old)
    for optimizer in old["optimizers"].values():
        for group in optimizer["optimizer"]["param_groups"]:
            group["params"] = list(dict.fromkeys(group["params"]))  # it kept a parameter that was listed twice
    return {
        "averages": [index for index, entry in enumerate(old["config"]["callbacks"]) if entry["name"] == "ema"],
        "parameters": {"growth": [], "requires_grad": {}},
        "dataset": {"set": {}, "generators": {}},
        "unsaved": {"job": {}, "dataset": []},
        "rank_differences": [],
        **{key: {} for key in ("evaluated", "modes", "generators", "feed", "group_members")},
        **dict.fromkeys(("weight_per_sample", "torch", "base_at_start")),
    } | old


def _of_a_script(old: Checkpoint) -> Checkpoint:
    """Each rank had a part of its own, which is now rank 0's and what differs from that."""
    saved: Checkpoint = {key: {} for key in ("buckets", "gradients", "found", "first_settings", "workers")}
    saved |= {"best": {"goal": [None, None], "step": None, "value": None}} | old
    ranks = saved.pop("ranks")
    own = [_own_part(part, old) for part in ranks]
    differences = [
        [*(((key,), value) for key, value in values.items()), *_changed_objects(part, old)]
        for part, values in zip(ranks[1:], own[1:], strict=True)
    ]
    if "lightning" in saved:  # it has rank 0's place in the data, which Lightning would give to all
        saved["lightning"]["loops"]["fit_loop"]["state_dict"] = {}
    return saved | own[0] | {"rank_differences": [[], *differences]}


def _own_part(part: Checkpoint, old: Checkpoint) -> Checkpoint:
    own = {key: value for key, value in part.items() if key not in ("objects", "unlogged")}
    if "epoch" in own:
        epoch = own["epoch"]
        own["data"] = epoch and _place_in_data(epoch, old["loop"], own["random"])
        own["epoch"] = epoch and {"random_at_top": epoch["random_at_top"]}
    return own | {"metrics": _metrics(part["unlogged"], {}, {})}


def _place_in_data(epoch: Checkpoint, loop: Checkpoint, random: Checkpoint) -> Checkpoint:
    """A loader with no state of its own was read again, from the random state at its start."""

    def generators(state: Checkpoint) -> Checkpoint:
        own = {name: each for name, each in state["own"].items() if name.startswith("loader.")}
        return {
            name if name == "loader.generator" else name.removeprefix("loader."): ("cpu", each.numpy().tobytes())
            for name, each in own.items()
        }

    done, state = loop["batches_done"], epoch["random_at_start"]
    if epoch["loader"] is not None:
        feed = {"kind": "stateful", "loader": epoch["loader"], "reports": (), "random": None, "has_ended": False}
    else:
        packed = marshal.dumps(state["python"], 2), to_bytes(state["numpy"]), state["torch"].numpy().tobytes()
        start = {"random": packed, "held": generators(state), "places": {}, "has_run_before": loop["epoch"] > 0}
        feed = {"kind": "read again", "start": start, "trail": {"draws": {}, "digests": {}}, "given": done}
    place = {"site": "train", "passes": 1, "first": {}, "now": generators(random), "open": [], "last": None}
    return {"places": {}, "fed": {"train": place}, "feeds": {"train": feed | {"done": done}}}


def _changed_objects(part: Checkpoint, old: Checkpoint) -> list[tuple[tuple[Any, ...], Any]]:
    changes = []
    for name, difference in part.get("objects", {}).items():
        if "whole" in difference:
            changes.append((("objects", name), difference["whole"]))
        else:
            holder = ("objects", name, "values") if TYPE in old["objects"][name] else ("objects", name)
            changes += [((*holder, key), value) for key, value in difference["changed"].items()]
    return changes


def is_lightnings_alone(saved: Checkpoint) -> bool:
    """Whether it has only what Lightning itself saves, which Lightning then has to restore."""
    return "fit" not in saved


def place_lightnings_loaders(rank: Any, combined: Any, start: Callable[[], None]) -> None:
    """For such a one. It knew the place only of a loader with a state of its own, and generators as of the stop."""
    if not rank.saved["is_between_epochs"]:
        if (states := rank.saved_value("loaders")) and not rank.has_same_ranks:
            file, count = rank.run.checkpoint(rank.step), len(rank.saved["rank_differences"])
            raise UserError(f"{file} has a loader's place for each of {count} ranks. Resume on {count}.")
        combined._load_state_dicts(states)
        start()
    for name, generator in rank.saved_value("random")["own"].items() if rank.has_same_ranks else ():
        index, _, path = name.split(".", 2)  # such as 0.loader.sampler.generator
        attrgetter(path)(combined.flattened[int(index)]).set_state(generator)
