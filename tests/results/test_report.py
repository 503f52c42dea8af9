import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import launcher
from launcher.report.curves import read_curves
from tests.support.results import HOSTILE, curve, finished, resumed, with_rate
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


def test_a_long_curve_becomes_the_means_of_even_stretches(run):
    values = np.random.RandomState(0).rand(12_800)
    values[256:512] = np.nan
    lines = [{"step": step, "loss": None if np.isnan(value) else value} for step, value in enumerate(values.tolist())]
    points = read_curves(finished(run, lines), most_points=60)["loss"].as_dict()
    assert points["steps"] == list(range(255, 12_800, 256)) and points["last"] == values[-1]
    np.testing.assert_allclose(np.array(points["values"], float), values.reshape(-1, 256).mean(1), rtol=1e-5)
