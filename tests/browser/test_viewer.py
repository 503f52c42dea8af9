import io
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import launcher
from tests.support.runs import attempts, last_checkpoint, wait_for_state
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.browser, pytest.mark.slurm]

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
            yield viewer
        finally:
            viewer.kill()


def field(page, label):
    return page.locator(f"xpath=//label[.='{label}']/following::input[not(@type='hidden')][1]")


def wait_for(page, label, pattern):
    wait_until(lambda: re.search(pattern, field(page, label).input_value()), f"{label} to show {pattern}")


def picture(page):
    """Left of the controls."""
    shot = page.screenshot(clip={"x": 0, "y": 0, "width": 560, "height": 450})
    return np.asarray(Image.open(io.BytesIO(shot)).convert("RGB")).astype(int)


def colourful(pixels):
    return (np.ptp(pixels, axis=2) > 40).mean()


def test_it_follows_a_live_run_through_a_requeue_and_changes_no_bit(cluster, tmp_path, run, page, monkeypatch):
    (tmp_path / "pause.py").write_text(PAUSE)
    settings = SMALL | {"callbacks": [{"name": f"{tmp_path}/pause.py:Pause"}]}
    alone = launcher.submit("radiance_field/demo", settings, local=True, procs=1, run_dir=tmp_path / "alone")
    (hold := tmp_path / "hold").touch()
    monkeypatch.setenv("HOLD", str(hold))
    launcher.submit("radiance_field/demo", settings, run_dir=run)
    page.set_viewport_size({"width": 900, "height": 450})
    with viewer_of(run) as viewer:
        address, ssh = re.search(r"http://[\d.:]+\d", viewer.stdout.readline())[0], viewer.stdout.readline()
        port = int(address.rpartition(":")[2])
        assert f"-L {port}:127.0.0.1:{port}" in ssh
        listening = [each.laddr for each in psutil.Process(viewer.pid).net_connections() if each.status == "LISTEN"]
        assert listening == [("127.0.0.1", port)]
        page.goto(address)
        wait_for(page, "Checkpoint", "step 2[01] of 150")
        page.get_by_role("alert").get_by_role("button").click()  # a notice that WebGL runs without a GPU
        field(page, "Rows at rest").fill("200")
        cluster("scontrol", "requeue", job := launcher.status(run)["job_id"])
        hold.unlink()
        wait_until(lambda: cluster.job(job, "JobState") == "PENDING", "the requeue")
        cluster("scontrol", "update", f"JobId={job}", "StartTime=now", check=False)
        wait_for_state(run, "completed")
        wait_for(page, "Picture", "sharp, 400 x 200, step 150")

        with_cameras = picture(page)
        field(page, "Cameras").uncheck()
        wait_until(lambda: 0.01 < colourful(picture(page)) < colourful(with_cameras) - 0.002, "the cameras to go")
        before = picture(page)
        field(page, "Cameras").check()
        wait_until(lambda: colourful(picture(page)) > colourful(before) + 0.002, "the cameras to come back")
        # Where the pictures differ most, over a patch, there is a camera.
        difference = torch.tensor(np.abs(with_cameras - before).sum(2))[None].float()
        row, column = divmod(int(torch.nn.functional.avg_pool2d(difference, 15, 1, 7).argmax()), before.shape[1])
        page.mouse.move(column, row)
        page.mouse.click(column, row)
        wait_until(lambda: not field(page, "Cameras").is_checked(), "the click")
        wait_until(lambda: colourful(picture(page)) > 1.3 * colourful(before), "the nearer view of that camera")
        wait_for(page, "Picture", "sharp")

        before = picture(page)
        page.mouse.move(100, 300)
        page.mouse.down()
        for x in range(110, 400, 5):
            page.mouse.move(x, 300)
            if field(page, "Picture").input_value().startswith("coarse"):
                break
        else:
            pytest.fail("no coarse picture came while the camera moved")
        page.mouse.move(200, 280)
        page.mouse.up()
        wait_for(page, "Picture", "sharp")
        wait_until(lambda: np.abs(picture(page) - before).mean() > 2, "another view")

        field(page, "Show").click()
        page.get_by_role("option", name="depth").click()
        wait_until(lambda: colourful(shown := picture(page)) == 0 and shown[0, 0].max() < 20 < shown.max(), "depth")
        wait_for(page, "Picture", "sharp")
        page.goto("about:blank")
        viewer.send_signal(signal.SIGINT)
        assert viewer.wait(120) == 0
    assert len(attempts(run)) == 2
    torch.testing.assert_close(last_checkpoint(run)["model"], last_checkpoint(alone)["model"], rtol=0, atol=0)
