"""Whether a result is best when lowest or when highest: as the config says, or else as its name says, or unknown."""

import re
from collections.abc import Iterator
from typing import Literal

from launcher.config.section import Key, dotted
from launcher.config.tree import Tree

Mode = Literal["min", "max"]

_MEASURES: dict[Mode, str] = {
    "min": "loss|losses|errors?|err|perplexity|ppl|nll|cross_entropy|bpc|bpb|mse|rmse|mae|mape|wer|cer|fid|lpips|epe",
    "max": "accuracy|acc|precision|recall|f1|auc|auroc|auprc|ap|map|iou|miou|dice|r2|top|psnr|ssim|bleu|rouge[a-z]*"
    "|exact_match|ndcg|mrr|spearmanr?|pearsonr?|reward|return|per_second",
}
# These say where or how a measure was taken. Any other word after it makes it something else, as in accuracy_drop.
_QUALIFIER = "(train|training|val|valid|validation|eval|test|dev|epoch|step|ema|mean|avg|total|macro|micro|rate|score)"
# Anywhere in a name, these turn the measure round or derive something from it, as in neg_loss and steps_to_accuracy.
_DERIVED = re.compile(r"\b(neg|negative|minus|inv|inverse|delta|diff|gap|drop|std|var|in|of|to)\b|(^|/)\W*1? ?-")
_PRUNE_KEY = ("prune", "key")
_PLATEAU = re.compile(r"torch\.optim\.lr_scheduler[.:]ReduceLROnPlateau")


def direction(name: str, config: Tree) -> Mode | None:
    """None if it is not known, and then the user must be asked."""
    for name_key, mode_key in _watchers(config):
        if config.get(name_key) == name and (mode := config.get(mode_key)) in ("min", "max"):
            return "max" if mode == "max" else "min"
    return _by_name(name)


def settle_directions(config: Tree, is_new: bool) -> None:
    """Gives a direction to each setting that watches a result and has none. What a run has stored stays as it is."""
    for name_key, mode_key in _watchers(config):
        name = config.get(name_key)
        if name and config.get(mode_key) is None and (is_new or name_key in config.origins):
            if (mode := direction(str(name), config)) is None:
                fix = "Give --min or --max." if name_key == _PRUNE_KEY else f"Set {dotted(mode_key)} to min or max."
                raise config.error(
                    name_key,
                    f"the name {name!r} does not say whether its lowest or its highest value is the best. {fix}",
                )
            if mode == "max" or name_key == _PRUNE_KEY:  # min is the default of the others
                config.put(mode_key, mode)
    name, own = config.get(_PRUNE_KEY), config.get(("prune", "mode"))
    if name and own in ("min", "max") and (other := direction(name, config)) != own:
        raise config.error(
            _PRUNE_KEY, f"it would keep the {own} of {name}, and another setting its {other}. Change one."
        )


def _watchers(config: Tree) -> Iterator[tuple[Key, Key]]:
    """For each setting that follows a result, the keys of the result's name and of its direction."""
    yield ("checkpoint", "best"), ("checkpoint", "best_mode")
    callbacks, groups = config.get(("callbacks",)), config.get(("optimizers",))
    for index in range(len(callbacks)) if isinstance(callbacks, list) else ():
        if config.get(("callbacks", index, "name")) == "early_stopping":
            yield ("callbacks", index, "metric"), ("callbacks", index, "mode")
    for group in groups if isinstance(groups, dict) else ():
        schedule = ("optimizers", group, "schedule")
        if _PLATEAU.fullmatch(str(config.get((*schedule, "name")))):
            yield (*schedule, "monitor"), (*schedule, "mode")
    yield _PRUNE_KEY, ("prune", "mode")


def _by_name(name: str) -> Mode | None:
    """By the last of its parts that ends in a known measure."""
    spaced = re.sub(r"(?:(?<=[a-z]{2})|(?<=\d))(?=[A-Z]\w)|_", " ", name).lower()
    if _DERIVED.search(spaced):
        return None
    for part in reversed(spaced.split("/")):
        words = "_".join(re.findall(r"[a-z]+\d*", part))
        for mode, measures in _MEASURES.items():
            if re.search(rf"(^|_)({measures})\d*(_{_QUALIFIER}|_top\d*)*$", words):
                return mode
        if re.fullmatch(rf"({_QUALIFIER}_)*score", words):
            return "max"
    return None
