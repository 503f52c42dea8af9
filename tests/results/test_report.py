import json
import tempfile
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import launcher
from launcher import UserError
from launcher.report.curves import as_curves
from launcher.runs.events import record_event
from launcher.runs.metrics import kept_metrics, survey_metrics
from launcher.runs.protocol import Ended
from tests.support.results import HOSTILE, add_usage, curve, finished, resumed, scripted, with_rate
from tests.support.runs import EXTRAS, make_run


class Page(HTMLParser):
    def __init__(self, printed):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(printed.removesuffix("\n")).read_text())
        self.data = json.loads(next(text for text in self.texts if text.startswith('{"runs"')))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def assert_self_contained(self):
        assert [tag for tag, _ in self.tags].count("script") == 2
        links = [each[name] for _, each in self.tags for name in ("src", "href") if name in each]
        assert all(link.startswith("data:image/png") for link in links)


def test_a_runs_page_is_one_file_in_which_text_stays_text(tmp_path, command):
    run = make_run(tmp_path / HOSTILE[1], {"callbacks": [{"name": f"{EXTRAS}:StopAt", "steps": [5]}]})
    with pytest.raises(SystemExit):
        launcher.Trainer(run)()
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "</script><script>": 1}\n{"step": 6, "train/lo')
    page = Page(command("report", run))
    page.assert_self_contained()
    assert {run.name, "signal", "repeated work", "</script><script>: 1"} <= set(page.texts)
    assert {"train/loss", "</script><script>"} <= {chart["name"] for chart in page.data["charts"]}
    assert [each["alt"] for tag, each in page.tags if tag == "img"] == ["val-points-errors"]


def test_several_runs_share_their_charts_and_show_their_changes(tmp_path, command):
    for index, name in enumerate(HOSTILE):
        run = finished(tmp_path / "runs" / name, curve("loss", [9, index]), params={name: name}, **with_rate(0.1))
    resumed(run, curve("loss", [-1], start=20), **with_rate(0.01))
    page = Page(command("report", "runs", "--out", tmp_path / "all.html"))
    page.assert_self_contained()
    assert [each["label"] for each in page.data["runs"]] == [HOSTILE[-1], *HOSTILE[:-1]]
    assert set(HOSTILE) <= set(page.texts)
    [chart] = page.data["charts"]
    assert [each["values"] for each in chart["curves"][:2]] == [[9, 4, -1], [9, 0]]
    assert page.data["runs"][0]["changes"] == [{"step": 20, "text": "optimizers.default.lr: 0.1 -> 0.01"}]
    assert {"Changes of settings", "optimizers.default.lr", "20"} <= set(Page(command("report", run.path)).texts)


def test_a_page_replaces_only_a_page(run, command, tmp_path):
    finished(run, curve("loss", [1]))
    assert command("report", run) == command("report", run)
    (source := tmp_path / "train.py").write_text("import torch")
    with pytest.raises(UserError, match="is no HTML page"):
        command("report", run, "--out", source)
    assert source.read_text() == "import torch"


def test_a_long_curve_becomes_the_means_of_even_stretches():
    values = np.random.RandomState(0).rand(12_800)
    values[256:512] = np.nan
    values[[700, 12_000]] = np.nan
    lines = [(step, {"loss": None if np.isnan(value) else value}) for step, value in enumerate(values.tolist())]
    points = as_curves(reversed(lines), most_points=60)["loss"].as_dict()
    assert points["steps"] == list(range(255, 12_800, 256)) and points["last"] == values[-1]
    assert (points["gaps"], points["first_gap"]) == ({1: 256, 2: 1, 46: 1}, 256)
    means = np.ma.masked_invalid(values.reshape(-1, 256)).mean(1).filled(np.nan)
    np.testing.assert_allclose(np.array(points["values"], float), means, rtol=1e-5)


def drawn(command, run):
    data = Page(command("report", run.path)).data
    curves = {chart["name"]: chart["curves"][0] for chart in data["charts"]}
    points = {name: dict(zip(each["steps"], each["values"], strict=True)) for name, each in curves.items()}
    return points, data["runs"][0]["restarts"]


@given(st.lists(st.tuples(st.integers(2, 30), st.floats(0, 0.99)), min_size=1, max_size=5), st.integers(1, 9))
def test_steps_that_a_script_has_discarded_count_nowhere(attempts, validate_every):
    """Each attempt takes some steps, and the next goes back over some of the steps so far."""
    lines, kept, start = [], [], 1
    for attempt, (length, share_kept) in enumerate(attempts):
        kept = [line for line in kept if line["step"] < start]
        for step in range(start, start + length):
            names = ["loss"] + ["val_loss"] * (step % validate_every == 0)
            new = [{"step": step, name: attempt + step / 1000} for name in names]
            lines, kept = lines + new, kept + new
        start = max(1, int(share_kept * step))
    with tempfile.TemporaryDirectory() as folder:
        run = scripted(Path(folder), lines)
        found = [{"step": step, **values} for step, values in kept_metrics(run, survey_metrics(run))]
    assert found[::-1] == kept


def test_a_restart_is_marked_and_what_it_discarded_is_neither_drawn_nor_the_best(run, command):
    lost = [*curve("loss", [3, 2, 0.001]), {"step": 30, "val_loss": 0.001}]
    run = scripted(run, [{"step": 10, "val_loss": 4}, *lost, *curve("loss", [1], start=10)])
    assert drawn(command, run) == ({"loss": {10: 3, 20: 1}, "val_loss": {10: 4}}, [20])
    for name, best in (("loss", 1), ("val_loss", 4)):
        assert json.loads(command("compare", run.path, "--json", "--by", name))[0]["best"] == best


def test_names_that_count_their_own_steps_discard_nothing_of_each_other(run, command):
    def epoch(number, value):
        return [{"step": 100 * number, "loss": value}, {"step": number, "val_loss": value}]

    run = scripted(run, [*epoch(1, 5), *epoch(2, 9), *epoch(3, 9), *epoch(2, 4), *epoch(3, 3)])
    assert drawn(command, run)[0] == {"loss": {100: 5, 200: 4, 300: 3}, "val_loss": {1: 5, 2: 4, 3: 3}}


def test_of_many_nodes_the_idlest_and_the_busiest_are_drawn_beside_what_was_allocated(run, command):
    run = finished(run, curve("loss", [1]))
    resumed(run, curve("loss", [1], start=10))
    add_usage(run, nodes=20)
    cpus, memory, load, *others = Page(command("report", run.path)).data["usage"]
    assert (cpus["name"], cpus["unit"], len(others)) == ("CPUs in use, the lowest and highest 8", "min", 2)
    assert [each["values"][0] for each in cpus["curves"]] == [*range(8), *range(12, 20), 32]
    assert memory["curves"][0]["values"] == [*range(1, 11), None, *range(1, 11)]
    assert memory["curves"][0]["steps"][-1] == 70
    assert {(each["owner"]["label"][:5], each["values"][0]) for each in load["curves"]} == {
        ("GPU 0", 75),
        ("alloc", 100),
    }


def test_a_local_run_that_was_cancelled_and_resumed_gets_no_advice(run, command):
    run = finished(run, curve("loss", [2]))
    resumed(run, curve("loss", [1], start=10))
    for number, action, reason in ((1, "stop", "cancelled"), (2, "finish", "completed")):
        steps = {"start_step": 10 * number - 10, "end_step": 10 * number, "saved_step": 10 * number}
        time = {"end_time": 36_000 * number + 20, "seconds": {"start-up": 10, "compute": 10}}
        record_event(run.attempt_file(number), Ended(action=action, reason=reason, **steps, **time))
    texts = Page(command("report", run.path)).texts
    assert "cancelled" in texts and not [text for text in texts if text.startswith("Advice")]
