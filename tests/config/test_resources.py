"""Ranges of nodes, the minimum time, and the CPUs of a GPU."""

import pytest

from launcher import UserError
from launcher.actions.drafts import draft, draft_from_stored
from launcher.actions.planning import Plan, PlannedRun
from launcher.cli import views
from launcher.config.files import load_config
from launcher.config.layers import Flags
from launcher.config.overrides import parse_overrides
from launcher.config.scaling import scaled
from launcher.runs.directory import Run
from launcher.slurm.batch import executor_for, warnings_about_request
from tests.support.runs import TOY


def config_of(*overrides, **flags):
    return draft(load_config(TOY), parse_overrides(overrides), Flags(**flags)).config


@pytest.mark.parametrize(
    ("typed", "stored"), [("2-8", "2-8"), (" 2 - 08 ", "2-8"), ("2\N{EN DASH}8", "2-8"), ("4-4", 4), ("4", 4), (4.0, 4)]
)
def test_nodes_as_people_type_them(typed, stored):
    assert config_of(nodes=typed).resources.nodes == config_of(f"resources.nodes={typed}").resources.nodes == stored


@pytest.mark.parametrize("typed", ["8-2", "0-2", 0, -1, "2-", "2,4", "two", 2.5, True, ""])
def test_what_is_no_number_of_nodes_is_refused(typed):
    with pytest.raises(UserError, match=r"--nodes.*a range such as 2-8"):
        config_of(nodes=typed)


def test_a_resume_keeps_a_range_or_replaces_it_whole(tmp_path):
    def resumed(**flags):
        return draft_from_stored(config_of(nodes="2-8"), tmp_path, [], Flags(**flags)).config.resources.nodes

    assert (resumed(), resumed(nodes="4"), resumed(local=True)) == ("2-8", 4, 1)
    with pytest.raises(UserError, match="Drop --nodes or --local"):
        config_of(nodes="1-2", local=True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.batch_size=13"], "may give 7 nodes, and then train.batch_size: 14 ranks"),
        (["train.batch_size=48", "train.even_shards=true"], "may give 5 nodes, and then train.even_shards: 10 ranks"),
        (
            ["train.batch_size=48", "train.parallel=fsdp", "train.shard_over=4"],
            "may give 3 nodes, and then train.shard",
        ),
        (["scaling={enabled: true, tuned_for_ranks: 4}"], "--nodes 2-8 has several"),
    ],
)
def test_a_range_with_a_size_that_cannot_work_is_refused(overrides, message):
    config_of(*overrides, nodes=2, procs=2).check_sizes(1000)
    with pytest.raises(UserError, match=message):
        scaled(config_of(*overrides, nodes="2-8", procs=2))[0].check_sizes(1000)


def test_the_plan_and_the_script_have_both_ends(tmp_path):
    config = config_of("train.batch_size=64", "slurm.min_time=10m", nodes="2-8", gpus=4)
    text = views.plan(Plan(tmp_path, [PlannedRun(Run(tmp_path), config)]))
    assert all(
        each in text for each in ("2 to 8 nodes x 4 GPUs = 8 to 32 GPUs", "2 to 8 per rank", "00:10:00 to 04:00")
    )
    script = executor_for(config, tmp_path, "run").script()
    assert all(f"#SBATCH --{each}\n" in script for each in ("nodes=2-8", "time-min=10", "time=240", "signal=USR2@150"))
    assert "--cpus-per-task=16\n" in script and "--ntasks" not in script
    assert "time-min" not in executor_for(config_of("slurm.min_time=1h", time="30m"), tmp_path, "run").script()


@pytest.mark.parametrize(
    ("overrides", "gpus", "cpus", "threads"),
    [([], None, 1, 1), ([], 8, 4, 1), (["train.workers=7"], 8, 8, 1), (["slurm.cpus_per_task=2"], 8, 2, 2)],
)
def test_a_gpu_gets_cpus_for_the_threads_that_feed_it(overrides, gpus, cpus, threads):
    config = config_of(*overrides, gpus=gpus)
    assert (config.cpus_per_rank, config.threads_per_rank) == (cpus, threads)


@pytest.mark.parametrize(("option", "doubts"), [("B:USR2@180", 0), ("SIGUSR2", 0), ("null", 0), ("B:USR1@90", 1)])
def test_a_warning_signal_that_the_run_would_not_take_for_one_is_named(option, doubts):
    assert len(list(warnings_about_request(config_of(f"slurm.sbatch.signal={option}")))) == doubts
