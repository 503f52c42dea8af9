"""Jobs from ordinary parts, split in any way, end as a plain loop does. `make plain-loop` runs hundreds."""

import json
import math
import os
import random
from dataclasses import asdict, dataclass, replace

import pytest
import torch

import launcher
from tests.plain_loop.job import SAMPLES, VAL_SAMPLES
from tests.plain_loop.oracle import OPTIMIZERS, SCHEDULES, train_plainly
from tests.plain_loop.parts import CHOICES, Net, Recipe, sentences
from tests.support.ranks import complete_on_ranks
from tests.support.runs import EXTRAS, last_checkpoint, make_run, metrics

CASES = int(os.environ.get("PLAIN_LOOP_CASES", 16))
STEPS = 6

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")]


@dataclass
class Settings:
    optimizer: str
    schedule: str
    clip: float | None
    ema: float
    validate_every: int
    ranks: int
    batch: int
    micro_batch: int | None
    workers: int
    finds_unused: bool
    stops: list[int]
    streams: bool
    parallel: str
    own_step: bool = False


def draw(case):
    choose = (generator := random.Random(case)).choice
    recipe = Recipe(**{name: choose(options) for name, options in CHOICES.items()})
    settings = Settings(
        optimizer=choose(list(OPTIMIZERS)),
        schedule=choose(list(SCHEDULES)),
        clip=choose([None, 0.3]),
        ema=choose([0.0, 0.9]),
        validate_every=choose([1, 2, 4, 100]),
        ranks=1 + case % 3,
        batch=choose([3, 6, 7]),
        micro_batch=choose([None, 1, 2]),
        workers=choose([0, 0, 2]),
        finds_unused=choose([False, False, recipe.checkpointing != "reentrant"]),
        stops=generator.sample(range(1, STEPS), choose([0, 1, 2])),
        streams=choose([False, False, True]),
        parallel=choose(["ddp", "ddp", "fsdp"]),
    )
    if settings.parallel == "fsdp":  # it cannot follow parameters that change
        recipe = replace(recipe, late="none", frozen=choose(["none", "always"]))
    elif choose([False, False, True]):  # it cannot accumulate, and torch has no reentrant pass into one group
        settings = replace(settings, own_step=True, micro_batch=None)
        recipe = replace(recipe, checkpointing=choose(["none", "plain"]))
    return recipe, settings


def through_launcher(folder, recipe, settings):
    (notes := folder / "notes").mkdir(parents=True)
    schedule = {"name": settings.schedule, **SCHEDULES[settings.schedule][1]}
    optimizer = {"name": settings.optimizer, **OPTIMIZERS[settings.optimizer][1], "schedule": schedule}
    config = {
        "job": f"tests.plain_loop.job:{'WithOwnStep' if settings.own_step else 'FromParts'}",
        "params": {"recipe": asdict(recipe), "notes": str(notes), "streams": settings.streams},
        "train": {
            "steps": STEPS,
            "batch_size": settings.batch,
            "micro_batch_size": settings.micro_batch,
            "parallel": settings.parallel,
            "workers": settings.workers,
            "clip_grad_norm": settings.clip,
            "unused_parameters": settings.finds_unused,
        },
        "optimizers": dict.fromkeys(["head", "default"] if settings.own_step else ["default"], optimizer),
        "validation": {"every_steps": settings.validate_every},
        "log": {"every_steps": 1},
        "callbacks": [{"name": f"{EXTRAS}:StopAt", "steps": settings.stops}],
    }
    if settings.ema:
        config["callbacks"].append({"name": "ema", "decay": settings.ema})
    (folder / "config.yaml").write_text(json.dumps(config))
    return complete_on_ranks(make_run(folder / "run", config=folder / "config.yaml"), settings.ranks)


def real_passes(settings, rank):
    """Under FSDP, a rank may make more, without weight."""
    share = len(range(rank, settings.batch, settings.ranks))
    return math.ceil(share / (settings.micro_batch or share))


def passes_of(notes, step, settings, are_needed):
    """The step's forward passes as they were split, or, where the split cannot matter, as one."""
    passes = [
        (rank, seed, indices)
        for rank in range(settings.ranks)
        for seed, indices in json.loads((notes / f"{step}-{rank}").read_text())[: real_passes(settings, rank)]
    ]
    batch = [index for *_, indices in passes for index in indices]
    assert len(set(batch)) == len(batch) == settings.batch
    return passes if are_needed else [(0, 0, batch)]


def tensors(module_or_state, prefix=""):
    state = module_or_state if isinstance(module_or_state, dict) else module_or_state.state_dict()
    return {key.removeprefix(prefix): value for key, value in state.items() if isinstance(value, torch.Tensor)}


def test_the_cases_have_each_kind_of_job_on_several_ranks():
    cases = [settings for _, settings in map(draw, range(CASES)) if settings.ranks > 1]
    assert any(each.own_step for each in cases) and any(each.streams for each in cases)
    assert {each.parallel for each in cases} == {"ddp", "fsdp"}


@pytest.mark.parametrize("case", range(CASES))
def test_a_job_ends_as_a_plain_loop_does(tmp_path, case):
    recipe, settings = draw(case)
    print(recipe, settings, sep="\n")
    run = through_launcher(tmp_path, recipe, settings)
    steps = [passes_of(tmp_path / "notes", step, settings, recipe.depends_on_the_split) for step in range(1, STEPS + 1)]
    data, val_data = sentences(recipe, SAMPLES), sentences(recipe, VAL_SAMPLES)
    net, average, logged = train_plainly(Net(recipe), data, val_data, steps, settings)

    close = {"rtol": 1e-3, "atol": 1e-4} if recipe.dtype == "float32" else {"rtol": 1e-5, "atol": 1e-6}
    torch.testing.assert_close(tensors(last_checkpoint(run)["model"], "net."), tensors(net), **close)
    torch.testing.assert_close(tensors(launcher.load_job(run).net), tensors(average.eval()), **close)
    for key in ("train/loss", "val/all/loss"):
        ours = {line["step"]: line[key] for line in metrics(run) if key in line}
        torch.testing.assert_close(ours, logged[key], **close)


@pytest.mark.parametrize("case", range(2, CASES, 6))
def test_a_stop_changes_no_bit_on_three_ranks(tmp_path, case):
    recipe, settings = draw(case)
    runs = []
    for settings.stops in ([1, 2, 3], []):
        runs.append(through_launcher(tmp_path / str(len(runs)), recipe, settings))
    stopped, straight = (tensors(last_checkpoint(run)["model"]) for run in runs)
    torch.testing.assert_close(stopped, straight, rtol=0, atol=0)
