"""Who has asked for a pass over a loader, and so which saved pass a new one stands for."""

import inspect
import sys
from collections.abc import Collection
from typing import Any

from launcher.data.passes import Saved
from launcher.data.place import Batches

_ROUNDS = "<passes begun>"  # kept in a generator's frame, so that it ends with that


def of_caller(is_in_loop: bool, is_new_pass: bool = False) -> dict[str, Any]:
    """If that is a generator, it has a state of its own: the passes that it has begun."""
    frames = []
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith(("launcher.data.", "launcher.session")):
            frames.append(frame)
    generators = [each for each in frames if each.f_code.co_flags & inspect.CO_GENERATOR]
    frame, rounds = generators[-1] if generators else frames[0], 0
    if generators and is_new_pass:
        rounds = frame.f_locals[_ROUNDS] = frame.f_locals.get(_ROUNDS, -1) + 1
    return {
        "site": frame.f_code.co_qualname,
        "rounds": rounds,
        "is_generator": bool(generators),
        "is_in_loop": is_in_loop,
        "is_renewed": False,
    }


def is_finished_round(origin: Saved, own_place: Saved, all_places: Collection[Saved]) -> bool:
    """A generator starts from its top. Its finished passes are empty, so it counts its way up at no cost."""

    def rounds_of(places: Collection[Saved]) -> list[int]:
        origins = (each["origin"] for place in places for each in place["open"])
        return [each["rounds"] for each in origins if each["site"] == origin["site"]]

    rounds = rounds_of([own_place]) or rounds_of(all_places)
    return origin["is_generator"] and origin["rounds"] < max(rounds, default=0)


def continued(origin: Saved, passes: list[Saved], is_first_step: bool) -> Saved | None:
    """The saved pass, if the script asks for one only because it has been started again."""

    def continues(saved: Saved) -> bool:
        earlier = saved["origin"]
        if origin["is_generator"] or earlier["is_generator"]:
            return origin["site"] == earlier["site"]
        is_finished = saved["has_ended"] or saved["outer"] == saved["start"]["form"]["batches"]
        return is_first_step and not (is_finished or earlier["is_renewed"])

    return next(filter(continues, passes), None)


def paired(live: list[Batches], saved: list[Saved]) -> list[tuple[Batches, Saved]]:
    """The passes that the script has begun again stand for its latest ones, and a generator's for a generator's."""
    pairs: list[tuple[Batches, Saved]] = []
    for is_generator in (False, True):
        ours = [each for each in live if each.origin["is_generator"] == is_generator]
        theirs = [each for each in saved if each["origin"]["is_generator"] == is_generator]
        pairs += zip(ours, theirs[-len(ours) :], strict=False)
    return pairs
