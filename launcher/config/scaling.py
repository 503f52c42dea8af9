"""Scales a config that was tuned for one number of ranks to another."""

from typing import Any

from launcher.config.schema import RATE_ARGUMENTS, Config
from launcher.config.validation import parse
from launcher.errors import UserError

_STEP_ARGUMENTS = ("milestones", "T_max", "T_0", "step_size", "total_iters", "decay_steps")  # of schedules


def scaled(config: Config) -> tuple[Config, str | None]:
    """The config for its ranks, keeping the batch per rank and the samples seen, and a line for the plan."""
    tuned, ranks = config.scaling.tuned_for_ranks, config.resources.ranks
    if config.scaling.enabled and config.resources.is_a_range:
        raise UserError(
            f"scaling.enabled fits the batch to one number of ranks, and --nodes {config.resources.nodes} has several. "
            "Ask for one number of nodes, or set scaling.enabled=false and train.batch_size."
        )
    if tuned is None or tuned == ranks:
        return config, None
    if not config.scaling.enabled:
        return config, f"tuned for {tuned} ranks and not scaled; scaling.enabled=true would scale it"
    values = config.model_dump(mode="json")
    batch = values["train"]["batch_size"] = max(1, round(config.train.batch_size * ranks / tuned))
    factor = batch / config.train.batch_size
    lr_factor = {"linear": factor, "sqrt": factor**0.5, "fixed": 1.0}[config.scaling.lr]

    def scale(section: dict[str, Any], names: tuple[str, ...], steps: bool) -> None:
        def one(value: float) -> float:
            return max(1, round(value / factor)) if steps else value * lr_factor

        for name in names:
            if value := section.get(name):
                section[name] = [one(item) for item in value] if isinstance(value, list) else one(value)

    scale(values["train"], ("steps",), steps=True)
    for name in ("validation", "checkpoint", "log"):
        scale(values[name], ("every_steps",), steps=True)
    for optimizer in values["optimizers"].values():
        schedule = optimizer["schedule"]
        scale(optimizer, ("lr",), steps=False)
        scale(schedule, RATE_ARGUMENTS, steps=False)
        scale(schedule, ("warmup_steps",), steps=True)
        if schedule["interval"] == "step":
            scale(schedule, _STEP_ARGUMENTS, steps=True)
            if schedule["name"] == "exponential":
                schedule["gamma"] **= factor
    note = (
        f"from {tuned} to {ranks} ranks: batch x{factor:.4g}, learning rate x{lr_factor:.4g}, steps x{1 / factor:.4g}"
    )
    return parse(Config, values), note
