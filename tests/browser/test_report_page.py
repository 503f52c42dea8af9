from pathlib import Path

import numpy as np
import pytest

from tests.support.results import HOSTILE, curve, finished, resumed, with_rate

pytestmark = pytest.mark.browser


def hover(page, across, down=0.5):
    """Over the first chart. Returns the tooltip's lines."""
    chart = page.locator(".chart svg").first
    box = chart.bounding_box()
    chart.hover(position={"x": 56 + across * (box["width"] - 74), "y": 12 + down * (box["height"] - 34)})
    return page.locator("#tooltip div").all_text_contents()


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

    def highest_label():
        return max(map(float, chart.locator("text[text-anchor=end]").all_text_contents()))

    assert page.locator("#runs label bdi").all_text_contents() == names
    assert "</script><b>" in page.locator("figcaption").all_text_contents()
    assert chart.locator(".curve").count() == 100 and highest_label() >= 1000
    assert hover(page, 0.5, 0)[0].endswith("run-99")
    page.get_by_label("run-99").uncheck()
    assert chart.locator(".curve").count() == 99 and highest_label() < 200
    hover(page, 0.5, 0.6)
    page.get_by_role("button", name="the first 5").click()
    lines = hover(page, 1, 1)
    assert [line.endswith(name) for line, name in zip(lines, HOSTILE, strict=True)] == [True] * 5
    page.get_by_placeholder("those with this text").fill("run-7")
    assert chart.locator(".curve").count() == 11
    page.get_by_role("button", name="none").click()
    assert "Nothing to show" in chart.text_content()
    assert page.evaluate("window.hacked") is None and page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
