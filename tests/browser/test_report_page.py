import math
from pathlib import Path

import numpy as np
import pytest

from tests.support.results import HOSTILE, add_usage, curve, finished, resumed, scripted, with_rate

pytestmark = pytest.mark.browser


def hover(page, across, down=0.5):
    """Over the first chart. Returns the tooltip's lines."""
    chart = page.locator(".chart > svg").first
    box = chart.bounding_box()
    chart.hover(position={"x": 56 + across * (box["width"] - 74), "y": 14 + down * (box["height"] - 36)})
    return page.locator("#tooltip div").all_text_contents()


def highest_label(chart):
    return max(map(float, chart.locator("text[text-anchor=end]").all_text_contents()))


def test_a_run_shows_its_values_and_changes_on_hover(run, cli, page):
    run = finished(run, curve("loss", [8, 4, None, 2, 1]), **with_rate(0.1))
    resumed(run, curve("loss", [0.5, 0.25, 0.125, 0], start=50), **with_rate(0.01))
    page.goto(Path(cli("report", run.path).stdout.strip()).as_uri())
    assert hover(page, 0) == ["8 at step 10"]
    assert hover(page, 0.25) == ["not finite at step 30"]
    assert hover(page, 0.5) == ["1 at step 50", "optimizers.default.lr: 0.1 -> 0.01 at step 50"]
    assert page.locator(".restart").count() == page.locator(".change").count() == 1
    assert page.locator("#changes td").all_text_contents() == ["50", "optimizers.default.lr", "0.1", "0.01"]
    page.get_by_label("Log scale").check()
    assert page.locator("#tooltip").is_hidden() and "NaN" not in page.locator(".chart").inner_html()


def test_a_hundred_runs_with_hostile_names_can_be_told_apart_and_hidden(tmp_path, cli, page):
    names = [*HOSTILE, *(f"run-{index}" for index in range(len(HOSTILE), 100))]
    random = np.random.RandomState(0)
    for index, name in enumerate(names):
        losses = 1000 * (index == 99) + index + 50 * 0.99 ** np.arange(1000) + random.rand(1000) / 2
        lines = [line | {"</script><b>": 1.0, "val/acc": -line["loss"]} for line in curve("loss", losses.tolist())]
        finished(tmp_path / "runs" / name, lines, params={"note": f"</script>{name}"})
    page.goto(Path(cli("report", "runs", "--by=loss").stdout.strip()).as_uri())
    chart = page.locator(".chart").first

    assert page.locator("#runs label bdi").all_text_contents() == names
    assert "</script><b>" in page.locator("figcaption").all_text_contents()
    page.get_by_label("Fit all values").check()
    assert chart.locator(".curve").count() == 100 and highest_label(chart) >= 1000
    assert hover(page, 0.5, 0)[0].endswith("run-99")
    page.get_by_label("run-99").uncheck()
    assert chart.locator(".curve").count() == 99 and highest_label(chart) < 200
    hover(page, 0.5, 0.6)
    page.get_by_role("button", name="the first 5").click()
    lines = hover(page, 1, 1)
    assert [line.endswith(name) for line, name in zip(lines, HOSTILE, strict=True)] == [True] * 5
    page.get_by_placeholder("name, setting or state").fill("run-7")
    assert chart.locator(".curve").count() == 11
    page.get_by_role("button", name="none").click()
    assert "Nothing to show" in chart.text_content()
    assert page.evaluate("window.hacked") is None and page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


ERROR = "ValueError: Expected input batch_size (64) to match target batch_size (32)."

# Text that is off the screen's sides, and the least contrast of any text or curve with the page.
CUT_OFF = """() => [...document.querySelectorAll("h1, p, td, bdi, figcaption, summary, svg text, .notes div, #tooltip")]
    .filter((each) => {
        const box = each.getBoundingClientRect();
        const frame = (each.closest("figure") ?? document.body).getBoundingClientRect();
        return box.width && (box.right > screen.width || box.left < (each.id == "tooltip" ? 0 : frame.left - 1));
    }).map((each) => each.textContent)"""
CONTRAST = """() => {
    const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3)
        .reduce((sum, part, index) => sum + [0.2126, 0.7152, 0.0722][index] * (part / 255) ** 2.2, 0.05);
    const paper = light(getComputedStyle(document.body).backgroundColor);
    const inks = Object.entries({ "p, td, small, .bad, .notes b": "color", "svg text": "fill", ".curve": "stroke" })
        .flatMap(([where, what]) => [...document.querySelectorAll(where)].map((each) => getComputedStyle(each)[what]));
    return Math.min(...inks.map((ink) => light(ink) / paper));
}"""


@pytest.fixture
def bad_day(tmp_path):
    """Seven healthy runs, and one for each way to go wrong."""

    def run(name, lr, change=lambda step, loss: loss, steps=2000, **more):
        losses = [change(step, 0.1 + lr + 2 * 0.997**step) for step in range(1, steps + 1)]
        lines = [{"step": step, "loss": loss, "tokens": 63712.5 + step / 1e5} for step, loss in enumerate(losses, 1)]
        return scripted(tmp_path / "runs" / name, lines, lr=lr, **more)

    for index, lr in enumerate([0.1, 0.01, 0.15, 0.001, 0.2, 0.3, 0.4]):
        run(f"fine-{'abcdefg'[index]}", lr, seed=index % 2, results={"f1": 0.5, "test": {"tokens": 63712.5}, "by": "x"})
    run("explodes", 0.5, lambda step, loss: loss if step < 700 else 1e38)
    run("late", 0.0, lambda step, loss: loss if step < 1900 else math.nan)
    run("holes", 0.25, lambda step, loss: math.nan if 900 <= step < 1700 and step % 2 else loss)
    run("crashes", 0.6, steps=300, error=f"{ERROR}\nmore")
    return tmp_path / "runs"


def test_the_axes_fit_the_healthy_runs_and_the_others_are_marked(bad_day, cli, page):
    page.goto(Path(cli("report", bad_day).stdout.strip()).as_uri())
    chart = page.locator(".chart").first
    for scale in ("linear", "log"):
        page.get_by_label("Log scale").set_checked(scale == "log")
        assert chart.locator(".curve").last.bounding_box()["height"] > 120
        assert chart.locator(".exit").count() == 1 and chart.locator(".first-gap").count() == 2
    assert chart.locator(".notes div").all_text_contents() == [
        "400 not finite, the first at step 901holes",
        "101 not finite, the first at step 1,900late",
        "leaves the axes by step 703, for 1e+38explodes",
    ]
    page.get_by_label("Fit all values").check()
    assert highest_label(chart) > 1e29 and chart.locator(".exit").count() == 0
    states = [" ".join(text.split()) for text in page.locator("#runs .state").all_text_contents()]
    assert states[-3:] == [f"failed: {ERROR}", "diverged at step 1,900, completed", "diverged at step 700, completed"]

    def found(text):
        page.locator("#filter").fill(text)
        return sorted(page.locator("#runs label:has(:checked) bdi").all_text_contents())

    assert found("0.1") == found("1e-1") == found("LR=0.1") == ["fine-a"]
    assert found("fine seed=1") == ["fine-b", "fine-d", "fine-f"]
    assert found("diverged") == ["explodes", "late"] and len(found("")) == 11
    page.get_by_label("Fit all values").uncheck()
    assert found("explodes") and highest_label(chart) < 3


def test_a_far_better_run_stays_within_the_axes(tmp_path, cli, page):
    for index, best in enumerate([0.001, 0.001, 0.001, 0.9]):
        scripted(tmp_path / f"runs/{index}", curve("val_acc", [0.001, best]))
    page.goto(Path(cli("report", "runs").stdout.strip()).as_uri())
    assert highest_label(page) >= 0.8 and page.locator(".exit").count() == 0


def test_on_a_dark_phone_all_can_be_read_and_a_tap_shows_values(bad_day, cli, phone):
    long = finished(bad_day.parent / ("w" * 100), curve("val/loss", [63712.5, 63712.6]), **with_rate(0.1))
    resumed(long, curve("val/loss", [63712.55], start=20), **with_rate(0.01))
    add_usage(long, nodes=2)
    for run, texts in [
        (bad_day, [ERROR, "2 diverged", "63,712"]),
        (bad_day / "crashes", [ERROR, "crashed"]),
        (bad_day / "fine-a", ["f1", "test.tokens", "63,712", "by"]),
        (long.path, ["63,712", "completed"]),
    ]:
        phone.goto(Path(cli("report", run).stdout.strip()).as_uri())
        assert all(text in phone.locator("body").inner_text() for text in texts)
        phone.locator(".chart > svg").first.tap()
        assert "step" in phone.locator("#tooltip").inner_text() and phone.locator("#tooltip").is_visible()
        assert phone.evaluate(CUT_OFF) == [] and phone.evaluate("document.documentElement.scrollWidth") == 390
        assert phone.evaluate(CONTRAST) > 3
        phone.locator("h1").tap()
        assert phone.locator("#tooltip").is_hidden()
    phone.get_by_label("Log scale").check()
    phone.get_by_role("img", name="CPUs in use").tap(position={"x": 56, "y": 186})
    lines = phone.locator("#tooltip div").all_text_contents()
    assert lines == ["0 at 1 minnode 0 (n0)", "1 at 1 minnode 1 (n1)", "32 at 1 minallocated"]
