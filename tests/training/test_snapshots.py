"""What a rank notes between two steps, and how that reaches the ranks that would save it."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from launcher.core import notes
from launcher.core.digest import digest
from launcher.core.nested import as_plain
from launcher.core.random_state import get_random_state, random_state, without_drawing
from launcher.core.registry import Registry, Scope, State, assembled
from launcher.core.snapshot import Snapshots, filled
from launcher.core.world import LOOPBACK, World, listen


def state_in(snapshot):
    taken = {
        each.layout.entry.key: filled(each.layout.outline, each.own, each.shared_tensors()) for each in snapshot.taken()
    }
    return assembled(snapshot.copies() | taken)


def test_a_snapshot_has_the_state_of_its_moment_whatever_has_changed_since_the_last():
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer, plain = torch.optim.AdamW(net.parameters()), {"seen": []}
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    things = {"net": net, "optimizer": optimizer, "schedule": schedule, "plain": plain, "random": random_state(dict)}
    registry = Registry(world := World())
    for name, thing in things.items():
        registry.register((name,), thing, Scope.PER_RANK)

    def train():
        net(torch.randn(3, 2)).sum().backward()
        optimizer.step()
        schedule.step()

    changes = [
        train,
        lambda: None,
        lambda: net[0].weight.data.mul_(0.9),
        lambda: setattr(net[0].bias, "data", torch.rand(2)),
        lambda: setattr(net[1], "running_mean", torch.rand(2)),
        lambda: net[1].register_buffer(f"late{len(plain['seen'])}", torch.rand(1)),
        lambda: plain["seen"].append(torch.rand(1)),
        lambda: torch.randn(1),  # each second one is kept aside by the first
        lambda: torch.randn(1, dtype=torch.double),
        lambda: random.gauss(0, 1),
        lambda: np.random.normal(),
    ]
    snapshots, dice = Snapshots(registry, world), random.Random(0)
    with without_drawing():
        train()
        for step, change in enumerate(dice.sample(4 * changes, 4 * len(changes))):
            snapshot = snapshots.take(step, "step", False)
            expected = copy.deepcopy(assembled(registry.read(Scope.PER_RANK)))
            assert digest(expected["random"]) == digest(as_plain(get_random_state()) | {"cudnn": {}})
            change()
            found = state_in(snapshot)
            assert {name: digest(found[name]) for name in things} == {name: digest(expected[name]) for name in things}


@pytest.mark.parametrize("far", [(), (1,), (0, 1, 2)], ids=["one machine", "mixed", "three machines"])
def test_both_savers_get_the_latest_notes_of_a_rank_that_is_gone(monkeypatch, far):
    listener, own_open, files = listen(LOOPBACK), notes._open, {}
    port = listener.getsockname()[1]
    server = dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())

    class Located(World):
        def gather(self, value):
            if isinstance(value, tuple):
                files[value[0]] = self.rank
            return super().gather(value)

    monkeypatch.setattr(notes, "_open", lambda path, name: own_open(path, "other" if files[path] in far else name))

    def run(rank):
        world, state, buffer = Located(rank, 3, server.clone(), b"secret"), {}, torch.zeros(2)
        registry, post = Registry(world), notes.Notes(world, pytest.fail)
        registry.register(("step",), State(state.copy, is_copy=True), Scope.PER_RANK)
        registry.register(("fixed",), State(lambda: rank, is_copy=True), Scope.PER_RANK)
        registry.register(("buffer",), buffer, Scope.FIRST_RANK)
        snapshots, taken = Snapshots(registry, world), []
        for step in range(7):
            state["pairs"] = step // 2
            buffer.fill_(step)
            taken.append(snapshots.take(step, "step", False))
            post.send(taken[-1], taken[-1].results)
        for store in post._stores._others:
            store.num_keys()  # its answer comes after all that was sent
        return post, taken

    with ThreadPoolExecutor(3) as threads:
        posts, taken = zip(*threads.map(run, range(3)), strict=True)
    posts[1].close()
    for saver, rank in ((0, 1), (0, 2), (2, 0), (2, 1)):
        assert (rank in posts[saver]._memory.others) == (rank not in far)
        assert posts[saver].received(rank, taken[saver][3]) is None
        for step in (4, 5, 6):
            note = posts[saver].received(rank, taken[saver][step])
            assert note.copies == {("step",): {"pairs": step // 2}, ("fixed",): rank}
            buffers = [filled(note.outlines[key], bits, []).tolist() for key, bits in note.own.items()]
            assert buffers == [[step, step]] * (rank == 0)
    for post in posts:
        post.close()
