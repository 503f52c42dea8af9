"""Loops that put other code or data in place at some step. A resume has it, or names it."""

import functools
import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributions.transforms import AffineTransform
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Sampler, Subset, SubsetRandomSampler

from launcher import UserError
from tests.session.test_variables import STEPS, crash, run_loop
from tests.support.attempts import STOPPED, attempt, new_run, term


class Rows(Dataset):
    def __init__(self, *transforms):
        self.rows, self.transforms = torch.rand(8, 2), list(transforms)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return functools.reduce(lambda row, transform: transform(row), self.transforms, self.rows[index])


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, row):
        return row * self.factor


def a_lambda(script):
    scale = lambda: 1.0  # noqa: E731
    for step in script.session.steps(STEPS):
        script.update(scale=scale())
        if step == 1:
            scale = lambda: 2.0  # noqa: E731


def a_partial(script):
    scale = functools.partial(math.pow, 1.0)
    for step in script.session.steps(STEPS):
        if step == 1:
            scale = functools.partial(math.pow, 0.5)
        script.update(scale=scale(step))


def a_child(script):
    for step in script.session.steps(STEPS):
        if step == 1:
            script.model[1] = nn.Tanh()
        script.update()


def a_new_hook(script):
    for step in script.session.steps(STEPS):
        if step == 1:
            script.model[0].weight.register_hook(lambda gradient: gradient * 0)
        script.update()


def a_removed_hook(script):
    handle = script.model.register_forward_hook(lambda module, inputs, output: output * 2)
    for step in script.session.steps(STEPS):
        if step == 1:
            handle.remove()
        script.update()


def in_epochs(script, loader, change):
    for epoch in script.session.epochs(3):
        for batch in script.session.batches(loader):
            script.update(batch)
        if epoch == 0:
            loader = change(loader) or loader


def a_collate(script):
    def change(loader):
        loader.collate_fn = lambda rows: torch.stack(rows) * 2

    in_epochs(script, DataLoader(Rows(), 4), change)


def other_samples(script):
    rows = Rows()
    in_epochs(script, DataLoader(Subset(rows, [0, 1, 2, 3]), 2), lambda _: DataLoader(Subset(rows, [4, 5, 6, 7]), 2))


def a_transform(script):
    def change(loader):
        loader.dataset.transforms[0] = torch.cos

    in_epochs(script, DataLoader(Rows(torch.sin), 4), change)


def an_augmentation_where_none_was(script):
    augment = None
    for step in script.session.steps(STEPS):
        if step == 1:
            augment = torch.sin
        script.update(augment(torch.ones(4, 2)) if augment else None)


@pytest.mark.parametrize("interrupt", [term, crash])
@pytest.mark.parametrize(
    ("loop", "name"),
    [
        *((a_lambda, "scale"), (a_partial, "scale"), (a_child, "1"), (a_new_hook, "hooks"), (a_removed_hook, "hooks")),
        *((a_collate, "collate_fn"), (other_samples, "loader"), (a_transform, "0")),
        (an_augmentation_where_none_was, "augment"),
    ],
)
def test_what_a_resume_lacks_is_named(run, loop, name, interrupt):
    assert attempt(run, run_loop, loop, 3, interrupt) == STOPPED
    with pytest.raises(UserError, match=rf"had set .*\.{name} to .*leave_out=\[{name}\]"):
        attempt(run, run_loop, loop)


def test_what_is_left_out_is_not_missed(run):
    attempt(new_run(run, checkpoint={"leave_out": ["hooks"]}), run_loop, a_new_hook, 3)
    assert attempt(run, run_loop, a_new_hook) != run_loop(a_new_hook, plain=True)


def chosen_in_each_step(script):
    scale = math.cos
    for step in script.session.steps(STEPS):
        scale = math.sin if step % 2 else math.cos
        script.model[1] = nn.Tanh() if step > 1 else nn.ReLU()
        script.update(scale=scale(step))


def chosen_above_the_loop(script):
    scale = math.sin if script.session.step > 1 else math.cos
    for step in script.session.steps(STEPS):
        script.update(scale=scale(step))
        if step == 1:
            scale = math.sin


def made_on_first_use(script):
    measure, results = None, []
    for step in script.session.steps(STEPS):
        loss = script.update()
        if step % 2:
            measure = measure or functools.partial(torch.mul, 2)
            results.append(measure(loss))
    return results


def a_loader_that_is_made_alike(script):
    rows = Rows()
    in_epochs(script, DataLoader(rows, 4), lambda _: DataLoader(rows, 4))


def settings_of_transforms(script):
    own, of_a_library = Scale(1.0), AffineTransform(0.0, 1.0)

    def change(loader):
        for transform, name in zip(loader.dataset.datasets[0].transforms, ("factor", "scale"), strict=True):
            setattr(transform, name, 2.0)

    in_epochs(script, DataLoader(ConcatDataset([Rows(own, of_a_library)]), 4), change)


class Curriculum(Sampler):
    def __init__(self):
        self.start = 0

    def __iter__(self):
        return iter(range(self.start, self.start + 4))


def a_samplers_setting(script):
    def change(loader):
        loader.sampler.start = 4

    in_epochs(script, DataLoader(Rows(), 2, sampler=Curriculum()), change)


def a_samplers_indices(script):
    def change(loader):
        loader.sampler.indices[0] = 7

    in_epochs(script, DataLoader(Rows(), 2, sampler=SubsetRandomSampler([0, 1, 2, 3])), change)


class Mining(Sampler):
    def __init__(self):
        self.scores = torch.ones(8)

    def __iter__(self):
        return iter(torch.multinomial(self.scores, 4).tolist())


def mines_hard_samples(script):
    loader = DataLoader(Rows(), 2, sampler=Mining())
    for _ in script.session.epochs(3):
        for batch in script.session.batches(loader):
            script.update(batch)
            loader.sampler.scores *= torch.rand(8)


class Collator(Scale):
    def __call__(self, rows):
        return torch.stack(rows) * self.factor


def a_collators_setting(script):
    def change(loader):
        loader.collate_fn.factor = 3.0

    in_epochs(script, DataLoader(Rows(), 4, collate_fn=Collator(1.0)), change)


def a_path_and_an_attribute_of_a_function(script):
    last, calls.count = Path("none"), 0
    for step in script.session.steps(STEPS):
        script.update(scale=1 / (calls() + len(last.name)))
        if step == 1:
            last = Path("out", "step-1.pt")
    return repr(last)


def calls():
    calls.count += 1
    return calls.count


@pytest.mark.parametrize("interrupt", [term, crash])
@pytest.mark.parametrize(
    "loop",
    [
        *(chosen_in_each_step, chosen_above_the_loop, made_on_first_use, a_loader_that_is_made_alike),
        *(settings_of_transforms, a_samplers_setting, a_path_and_an_attribute_of_a_function),
        *(a_samplers_indices, mines_hard_samples, a_collators_setting),
    ],
)
def test_what_a_resume_can_have_is_not_refused(run, loop, interrupt):
    for step in range(1, STEPS):
        assert attempt(run, run_loop, loop, step, interrupt) == STOPPED
    assert attempt(run, run_loop, loop) == run_loop(loop, plain=True)


def test_a_loop_around_the_steps_must_start_where_it_was(run):
    def loop(script, knows_its_epoch):
        steps = script.session.steps(STEPS)
        for epoch in range(script.session.step // 2 * knows_its_epoch, 3):
            for _ in steps:
                script.update(scale=epoch + 1)
                if script.session.step % 2:
                    break

    attempt(run, run_loop, functools.partial(loop, knows_its_epoch=False), 2)
    with pytest.raises(UserError, match="was at epoch = 1, and would start again at 0"):
        attempt(run, run_loop, functools.partial(loop, knows_its_epoch=False))
    assert attempt(run, run_loop, functools.partial(loop, knows_its_epoch=True)) != STOPPED
