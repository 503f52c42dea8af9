"""A script's optimizers and dicts come back as the script holds them, or the run is refused."""

import pytest
import torch
from torch import nn

from launcher import Session, UserError
from tests.support.attempts import STOPPED, attempt, new_run, term
from tests.support.training import notes


def update(model, optimizer):
    optimizer.zero_grad()
    (model.weight - 5).square().sum().backward()
    optimizer.step()


def new_model():
    torch.manual_seed(0)
    return nn.Linear(1, 1, bias=False)


@pytest.mark.parametrize("given", [0, 1])
def test_an_optimizer_or_scheduler_in_the_scripts_variables_is_saved_though_it_was_not_given(run, given):
    def script(stop_at=None):
        model = new_model()
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10)
        for step in Session(model=model, **dict([("optimizer", optimizer)][:given])).steps(8):
            update(model, optimizer)
            scheduler.step()
            if step == stop_at:
                term()
        return model.weight.item()

    assert attempt(run, script, 3) == STOPPED and attempt(run, script) == attempt(None, script)


class Holder:
    def __init__(self, model):
        self.inner = torch.optim.Adam(model.parameters())
        self.state_dict, self.load_state_dict = self.inner.state_dict, self.inner.load_state_dict


@pytest.mark.parametrize("kind", ["replaced", "stateless", "new in each step", "held"])
def test_an_optimizer_whose_state_would_be_lost_is_refused_as_soon_as_it_shows(run, kind):
    def script():
        model = new_model()
        holder = Holder(model)
        optimizer = holder.inner if kind == "held" else torch.optim.SGD(model.parameters(), 0.1)
        for step in Session(model=model, holder=holder).steps(6):
            if kind == "new in each step" or (step == 2 and kind != "held"):
                optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9 * (kind != "stateless"))
            update(model, optimizer)
        return step

    if kind == "replaced":
        with pytest.raises(UserError, match="a SGD that the Session was not given"):
            attempt(run, script)
    else:
        assert attempt(run, script) == 5


@pytest.mark.parametrize("sets_it_itself", [False, True])
def test_a_new_rate_in_the_script_takes_effect_or_is_refused(run, sets_it_itself):
    def script(rate, stop_at=None):
        model = new_model()
        optimizer = torch.optim.SGD(model.parameters(), rate)
        for step in Session(model=model, optimizer=optimizer).steps(4):
            if sets_it_itself:
                optimizer.param_groups[0]["lr"] = rate
            update(model, optimizer)
            if step == stop_at:
                term()
        return optimizer.param_groups[0]["lr"]

    assert attempt(run, script, 0.1, stop_at=1) == STOPPED
    if sets_it_itself:
        assert attempt(run, script, 0.05) == 0.05
    else:
        with pytest.raises(UserError, match=r"lr=0\.05, not 0\.1.*optimizers\.default\.lr=0\.05"):
            attempt(run, script, 0.05)
        assert attempt(run, script, 0.1) == 0.1


def test_other_names_for_the_parts_of_a_dict_or_an_optimizer_stay_good(run):
    def script(stop_at=None):
        model, stats = new_model(), {"losses": [], "by": {"class": [0, 0]}, "twins": [[]] * 2}
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        losses, counts, [group] = stats["losses"], stats["by"]["class"], optimizer.param_groups
        for step in Session(model=model, optimizer=optimizer, stats=stats).steps(6):
            group["lr"] = 0.1 / (1 + step)
            update(model, optimizer)
            losses.append(step)
            counts[step % 2] += step
            stats["twins"] = [[*stats["twins"][0], step], [*stats["twins"][1], -step]]
            if step == stop_at:
                term()
        return stats, model.weight.item()

    assert attempt(run, script, 2) == STOPPED and attempt(run, script) == attempt(None, script)


@pytest.mark.parametrize("how", ["found", "held"])
def test_a_save_waits_for_the_update_of_an_optimizer_that_was_not_given_itself(run, how):
    def script(stop_at=None):
        model = new_model()
        holder = Holder(model)
        optimizer = holder.inner if how == "found" else None  # noqa: F841
        for step in Session(model=model, holder=holder if how == "held" else None).steps(9):
            (model.weight - step).square().sum().backward()
            if step % 3 == 2:
                holder.inner.step()
                model.zero_grad()
            if step == stop_at:
                term()
        return model.weight.item()

    assert attempt(run, script, 3) == STOPPED and attempt(run, script) == attempt(None, script)


@pytest.mark.parametrize("changes_them_later", [False, True])
def test_the_result_that_makes_a_loop_break_can_be_the_best(run, changes_them_later):
    def script():
        session = Session(model=(model := new_model()))
        for step in session.steps(9):
            model.weight.data.fill_(step)
            session.log(accuracy=step)
            if step == 4:
                break
        model.weight.data += changes_them_later

    attempt(new_run(run, checkpoint={"best": "accuracy", "best_mode": "max"}), script)
    best = torch.load(run / "checkpoints" / "best.pt", weights_only=True)
    assert best["objects"]["model"]["weight"].item() == best["best"]["value"] == 4 - changes_them_later


def test_a_large_sparse_tensor_is_not_copied_in_each_step(run):
    def script():
        list(Session(graph=torch.ones(2**22).to_sparse()).steps(2))

    attempt(run, script)
    assert "graph has large tensors that are sparse" in notes(run)
