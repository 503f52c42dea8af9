"""A Session on several ranks."""

import os
import pickle
import time

import pytest
import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader

import launcher
from launcher.core.placement import find_placement
from launcher.core.world import World
from launcher.runs.directory import Run
from tests.session.loops import assert_same, in_epochs, in_steps, with_ddp
from tests.session.test_resume import notes
from tests.support.attempts import STOPPED, attempt, attempt_on, new_run, term
from tests.support.runs import attempts, last_checkpoint, metrics

pytestmark = pytest.mark.slow

EACH_STEP = {"every_steps": 1}  # a line needs a vote, so the ranks stop at the very step of the signal


def rank():
    return int(os.environ["RANK"])


def own_objects(run, rank):
    return [key[1:] for key, _ in last_checkpoint(run)["rank_differences"][rank] if key[0] == "objects"]


def test_three_ranks_of_ddp_all_stop_at_a_signal_to_one_and_end_with_the_plain_loops_bits(run):
    """Two ranks would hide a changed order of additions."""
    new_run(run, log=EACH_STEP)
    assert attempt_on(3, run, with_ddp, stop_at=1, stop_rank=2) == [STOPPED] * 3
    assert attempt_on(3, run, with_ddp, stop_at=4, stop_rank=1) == [STOPPED] * 3
    assert_same(attempt_on(3, run, with_ddp), attempt_on(3, None, with_ddp, plain=True))
    assert attempts(run) == [(0, 1, "signal"), (1, 4, "signal"), (4, 9, "completed")]
    assert own_objects(run, 1) == [("model", "middle.0.running_mean"), ("model", "middle.0.running_var")]


def test_ranks_with_no_process_group_each_get_their_own_model_back(run):
    assert attempt_on(2, new_run(run, log=EACH_STEP), in_steps, stop_at=3, stop_rank=1) == [STOPPED] * 2
    results = attempt_on(2, run, in_steps)
    assert_same(results, attempt_on(2, None, in_steps, plain=True))
    assert attempts(run) == [(0, 3, "signal"), (3, 9, "completed")]
    assert not torch.equal(*(result["model"]["last.weight"] for result in results))


def makes_its_group_later():
    counts = {"steps": 0}
    session = launcher.Session(counts=counts)
    dist.init_process_group("gloo")
    for step in session.steps():
        dist.all_reduce(torch.ones(1))
        counts["steps"] += 1
        session.log(rank=rank(), **({"only": step} if rank() == 1 else {}))
        if step == 100 and rank() == 1:
            term()


def test_quick_steps_share_a_vote_in_a_group_that_is_made_after_the_session(run):
    assert attempt_on(2, run, makes_its_group_later) == [STOPPED] * 2
    saved = last_checkpoint(run)
    assert 100 < saved["step"] == saved["objects"]["counts"]["steps"] <= 120 and not own_objects(run, 1)
    assert [(line["step"], line["rank"], line["only"]) for line in metrics(run)[:2]] == [
        (20, 0.5, 9.5),
        (40, 0.5, 29.5),
    ]


def test_another_number_of_ranks_goes_on_in_the_epoch_and_says_what_it_lost(run):
    assert attempt_on(2, new_run(run, log=EACH_STEP), in_epochs, "sharded", stop_at=5) == [STOPPED] * 2
    first, second, third = attempt_on(3, run, in_epochs, "sharded")
    assert torch.equal(first["model"]["last.weight"], third["model"]["last.weight"])
    assert first["numbers"][2]["steps"] == 5 + 1 + 2 and first["numbers"][3] != second["numbers"][3]
    assert "from 2 to 3 ranks" in notes(run) and "rank 0's notes" in notes(run)


def holds_a_loader():
    for _ in launcher.Session(loader=StatefulDataLoader(range(4))).steps(1):
        pass


def test_a_loaders_place_cannot_be_shared_among_other_ranks(run):
    assert attempt_on(2, run, holds_a_loader) == [None, None]
    with pytest.raises(launcher.UserError, match=r"holds loader for each of 2 ranks.*Resume on 2 ranks"):
        attempt(run, holds_a_loader)


def leaves_early():
    for step in launcher.Session().steps(100):
        if step == 3 and rank() == 1:
            break


def has_uneven_batches():
    session = launcher.Session()
    for _ in session.epochs(2):
        for _ in session.batches(range(3 + rank())):
            pass


@pytest.mark.parametrize(
    ("script", "message"),
    [(leaves_early, "rank 1 is outside its loop, after step 3"), (has_uneven_batches, "at the end of an epoch")],
)
def test_ranks_that_part_ways_get_an_error_and_do_not_hang(run, script, message):
    error = attempt_on(2, run, script)[0]
    assert message in str(error) and "All ranks must take the same steps" in str(error)
    assert max(Run(run).checkpoint_steps(), default=0) <= 3


def hides_its_ranks(folder):
    own = rank()
    for name in ("RANK", "WORLD_SIZE", "TORCHELASTIC_USE_AGENT_STORE"):  # as under torch.multiprocessing.spawn
        del os.environ[name]
    os.environ["LAUNCHER_RUN"] = f"{folder}/{own}"
    os.environ.pop("TORCHELASTIC_RUN_ID")
    session = launcher.Session()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=own, world_size=2)
    next(session.steps(1))


def test_a_session_that_could_not_know_of_the_ranks_is_refused(tmp_path):
    for error in attempt_on(2, None, hides_its_ranks, tmp_path):
        assert isinstance(error, launcher.UserError) and "after init_process_group" in str(error)


def exchanges(run):
    peers = World.meet(Run(run), find_placement())
    time.sleep(0.1 * rank())
    large = peers.gather_on_first(bytes([rank()]) * 9 * 2**20)
    rounds = [peers.gather(rank() * number) for number in range(3)]
    peers.leave()
    return [(len(data), set(data)) for data in large], rounds


def test_peers_pass_more_than_a_store_takes_in_one_request(run):
    rounds = [[0, 0], [0, 1], [0, 2]]
    assert attempt_on(2, None, exchanges, new_run(run)) == [
        ([(9 * 2**20, {0}), (9 * 2**20, {1})], rounds),
        ([], rounds),
    ]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def meets_a_stranger(run):
    world = World.meet(Run(run), find_placement())
    if world.is_first:
        data = pickle.dumps(Trap(run / "sprung"))
        stranger = dist.TCPStore(world.store.host, world.store.port)
        stranger.append("round-1", (1).to_bytes(4, "little") + len(data).to_bytes(4, "little") + data)
        stranger.check(["round-1"])
    return world.gather(None)


def test_what_a_stranger_writes_to_the_store_is_refused_unread(run):
    error = attempt_on(2, None, meets_a_stranger, new_run(run))[0]
    assert "Something other than a rank" in str(error) and not (run / "sprung").exists()
