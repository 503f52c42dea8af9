import io
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import launcher
from jobs.radiance_field.procedural import procedural_views
from jobs.radiance_field.views import Views
from tests.support.runs import attempts, last_checkpoint, make_run, wait_for_state
from tests.support.scenes import write_split
from tests.support.waiting import wait_until

pytestmark = pytest.mark.browser

SMALL = {
    "params": {"downscale": 4, "resolutions": [8, 24], "steps_per_ray": 32, "occupancy_resolution": 16},
    "params.points_per_step": 8192,
    "train.steps": 150,
    "checkpoint.every_steps": 10,
}

PAUSE = """
import os, time
import launcher

class Pause(launcher.Callback):
    def on_step_end(self):
        while self.progress.step == 21 and os.path.exists(os.environ.get("HOLD", "")):
            time.sleep(0.1)
"""


@contextmanager
def viewer_of(run):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = f"{os.environ['PYTHONPATH']}:{Path(find_spec('viser').origin).parents[1]}"
    command = [sys.executable, "-m", "jobs.radiance_field", "view", run, f"--port={port}"]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it, as would its child
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": path}) as viewer:
        try:
            viewer.address = viewer.stdout.readline().split()[1]
            yield viewer
        finally:
            viewer.kill()


def field(page, label):
    return page.locator(f"xpath=//label[.='{label}']/following::input[not(@type='hidden')][1]")


def wait_for(page, label, pattern):
    wait_until(lambda: re.search(pattern, field(page, label).input_value()), f"{label} to show {pattern}")


def visit(page, address):
    page.goto(address)
    page.get_by_role("alert").get_by_role("button").click()  # a notice that WebGL runs without a GPU
    wait_for(page, "Picture", "step")
    field(page, "Rows at rest").fill("96")


def picture(page):
    """Without the controls."""
    shot = page.screenshot(style="body * { visibility: hidden } canvas { visibility: visible !important }")
    return np.asarray(Image.open(io.BytesIO(shot)).convert("RGB")).astype(int)


def colourful(pixels):
    return (np.ptp(pixels, axis=2) > 40).mean()


def psnr(pixels, photos):
    """Of the square in the middle of the window, against the most similar photo."""
    margin = (pixels.shape[1] - pixels.shape[0]) // 2
    square = Image.fromarray(pixels[:, margin:-margin].astype(np.uint8)).resize(photos.shape[1:3], Image.BOX)
    return 10 * math.log10(255**2 / ((photos.astype(float) - np.asarray(square)) ** 2).mean((1, 2, 3)).min())


@pytest.mark.slurm
def test_it_follows_a_live_run_through_a_requeue_and_changes_no_bit(cluster, tmp_path, run, page, monkeypatch):
    (tmp_path / "pause.py").write_text(PAUSE)
    settings = SMALL | {"callbacks": [{"name": f"{tmp_path}/pause.py:Pause"}]}
    alone = launcher.submit("radiance_field/demo", settings, local=True, procs=1, run_dir=tmp_path / "alone")
    (hold := tmp_path / "hold").touch()
    monkeypatch.setenv("HOLD", str(hold))
    launcher.submit("radiance_field/demo", settings, run_dir=run)
    page.set_viewport_size({"width": 900, "height": 450})
    with viewer_of(run) as viewer:
        visit(page, viewer.address)
        wait_for(page, "Checkpoint", "step 2[01] of 150")
        wait_for(page, "Run", "running")
        cluster("scontrol", "requeue", job := launcher.status(run)["job_id"])
        hold.unlink()
        wait_until(lambda: cluster.job(job, "JobState") == "PENDING", "the requeue")
        cluster("scontrol", "update", f"JobId={job}", "StartTime=now", check=False)
        wait_for_state(run, "completed")
        wait_for(page, "Picture", "sharp, 192 x 96, step 150")
        wait_for(page, "Run", "completed")

        before = picture(page)
        page.mouse.move(100, 400)
        page.mouse.down()
        for x in range(110, 400, 5):
            page.mouse.move(x, 400)
            if field(page, "Picture").input_value().startswith("coarse"):
                break
        else:
            pytest.fail("no coarse picture came while the camera moved")
        page.mouse.move(200, 380)
        page.mouse.up()
        wait_for(page, "Picture", "sharp")
        wait_until(lambda: np.abs(picture(page) - before).mean() > 2, "another view")
        page.goto("about:blank")
        viewer.send_signal(signal.SIGINT)
        assert viewer.wait(120) == 0
    assert len(attempts(run)) == 2
    torch.testing.assert_close(last_checkpoint(run)["model"], last_checkpoint(alone)["model"], rtol=0, atol=0)


@pytest.fixture(scope="module")
def rolled(tmp_path_factory):
    """A finished run, and its photos, which were taken by cameras that lie on their sides."""
    folder, views = tmp_path_factory.mktemp("rolled"), procedural_views("train", 4)
    quarter_turn = torch.tensor([[0.0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    views = Views(views.images.rot90(1, (1, 2)).contiguous(), views.poses @ quarter_turn, views.field_of_view)
    write_split(folder, "train", views)
    settings = SMALL | {"params.scene": folder, "params.downscale": 1}
    launcher.Trainer(run := make_run(folder / "run", settings, "radiance_field/demo"))()
    return run, views.images.numpy()


def test_only_who_has_its_address_can_open_it(rolled):
    from websockets.exceptions import InvalidStatus
    from websockets.sync.client import connect

    get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with viewer_of(rolled[0]) as viewer:
        port, secret = re.fullmatch(r"http://127\.0\.0\.1:(\d+)/(.{32})/", viewer.address).groups()
        assert f"-L {port}:127.0.0.1:{port}" in viewer.stdout.readline() + viewer.stdout.readline()
        listening = [each.laddr for each in psutil.Process(viewer.pid).net_connections() if each.status == "LISTEN"]
        assert listening == [("127.0.0.1", int(port))]
        for path in ("", "index.html", secret[:-1], f"{secret}x/"):
            with pytest.raises(urllib.error.HTTPError, match="403"):
                get(f"http://127.0.0.1:{port}/{path}")
            with pytest.raises(InvalidStatus, match="403"):
                connect(f"ws://127.0.0.1:{port}/{path}", proxy=None)
        assert b"<html" in get(viewer.address).read()


def test_a_click_shows_what_a_camera_saw_and_there_is_a_way_back(rolled, page):
    run, photos = rolled
    page.set_viewport_size({"width": 900, "height": 450})
    with viewer_of(run) as viewer:
        visit(page, viewer.address)
        field(page, "Cameras").uncheck()
        wait_for(page, "Picture", "sharp, 192 x 96")
        overview = picture(page)
        field(page, "Cameras").check()
        wait_until(lambda: colourful(picture(page)) > colourful(overview) + 0.002, "the cameras")
        # Where the pictures differ most, over a patch that the controls do not cover, there is a camera.
        difference = torch.tensor(np.abs(picture(page) - overview).sum(2))[None, :, :560].float()
        row, column = divmod(int(torch.nn.functional.avg_pool2d(difference, 15, 1, 7).argmax()), 560)
        page.mouse.move(column, row)
        page.mouse.click(column, row)
        wait_until(lambda: psnr(picture(page), photos) > 22, "that camera's view, with its angle and its roll")
        field(page, "Depth").check()  # a photo would stay in colour
        wait_until(lambda: colourful(picture(page)[:, 250:650]) < 0.002, "depth, with no photo before it")
        assert field(page, "Cameras").is_checked()
        field(page, "Depth").uncheck()
        field(page, "Cameras").uncheck()
        page.get_by_role("button", name="Back to the overview").click()
        wait_until(lambda: np.abs(picture(page) - overview).mean() < 0.5, "the overview")


def test_each_tab_has_its_own_controls_and_none_can_end_the_viewer(rolled, run, page, phone):
    shutil.copytree(rolled[0], run)
    page.set_viewport_size({"width": 900, "height": 450})
    with viewer_of(run) as viewer:
        visit(page, viewer.address)
        visit(phone, f"{viewer.address}?darkMode")
        for is_ticked in (True, False, True):
            field(phone, "Depth").tap()
            assert field(phone, "Depth").is_checked() == is_ticked
        field(phone, "Cameras").tap()
        wait_until(lambda: colourful(shown := picture(phone)) == 0 and shown[0, 0].max() < 20 < shown.max(), "depth")
        for typed, rows in (("00", 64), ("100", 100), ("-8", 64)):
            field(phone, "Rows at rest").fill(typed)
            wait_for(phone, "Picture", f"sharp, .* x {rows},")
        wait_for(page, "Picture", "sharp, 192 x 96")
        assert colourful(picture(page)) > 0.01 and field(page, "Cameras").is_checked()
        phone.close()

        (run / "checkpoints/step-000000150.pt").unlink()
        wait_for(page, "Picture", "step 140")
        shutil.rmtree(run)
        for label, text in (("Checkpoint", "none"), ("Picture", "none"), ("Run", "removed")):
            wait_for(page, label, text)
        wait_until(lambda: colourful(picture(page)) == 0, "an empty view")
        assert viewer.poll() is None


def test_an_error_in_a_picture_is_shown_and_outlived(rolled, page, monkeypatch, capfd):
    from jobs.radiance_field.viewer.following import Follower
    from jobs.radiance_field.viewer.server import Viewer

    def run_out_of_memory(*_):
        raise RuntimeError("out of memory")

    viewer = Viewer(follower := Follower(str(rolled[0]), "cpu"), "127.0.0.1", 0)
    with ThreadPoolExecutor() as pool:
        served = pool.submit(viewer.serve)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(follower.job.field, "forward", run_out_of_memory)
                page.goto(viewer.address)
                wait_for(page, "Picture", "failed: out of memory")
            wait_for(page, "Picture", "step 150")
        finally:
            page.goto("about:blank")
            viewer.stop()
        served.result()
    assert capfd.readouterr().err.count("out of memory") == 1
