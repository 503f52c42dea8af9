"""Shows the run's state to all tabs, and shares the time for rendering among them."""

import itertools
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from jobs.radiance_field.job import RadianceField
from jobs.radiance_field.viewer.access import private_server
from jobs.radiance_field.viewer.following import Follower
from jobs.radiance_field.viewer.tab import OVERVIEW_ANGLE, OVERVIEW_POSITION, Tab, TrainingCamera, training_cameras

LOOK_SECONDS = 2.0
LOOKS_PER_STATE = 5
IDLE_SECONDS = 0.02


class Viewer:
    def __init__(self, follower: Follower, host: str, port: int) -> None:
        self._follower = follower
        self._server, self.address = private_server(host, port, follower.folder.name)
        self.port = self._server.get_port()
        gui, camera = self._server.gui, self._server.initial_camera
        gui.configure_theme(show_share_button=False, show_logo=False)  # the button opens a public tunnel
        camera.position, camera.fov = RadianceField.Params().bound * OVERVIEW_POSITION, OVERVIEW_ANGLE
        self._state = gui.add_text("Run", follower.state, disabled=True)
        self._checkpoint = gui.add_text("Checkpoint", "none", disabled=True)
        self._tabs: dict[int, Tab] = {}
        self._params: RadianceField.Params | None = None
        self._cameras: list[TrainingCamera] = []
        self._reported: set[str] = set()
        self._stopped = threading.Event()

    def serve(self) -> None:
        # Pictures do not wait for a checkpoint to load, for the training's photos, or for SLURM.
        threading.Thread(target=self._follow).start()
        try:
            while not self._stopped.is_set():
                if not self._work():
                    time.sleep(IDLE_SECONDS)
        except KeyboardInterrupt:
            pass
        finally:
            self.stop()
            self._server.stop()

    def stop(self) -> None:
        self._stopped.set()

    def _follow(self) -> None:
        for look in itertools.count():
            with self._reporting("A checkpoint cannot be loaded"):  # the run may prune it while it is being read
                self._follower.look()
            if look % LOOKS_PER_STATE == 0:
                with self._reporting("The run's state is not known"):
                    self._follower.ask_state()
            job = self._follower.job
            self._state.value, self._checkpoint.value = self._follower.state, _describe(job)
            if job is not None and job.params != self._params:
                self._params, self._cameras = job.params, []
                self._server.initial_camera.position = job.params.bound * OVERVIEW_POSITION
                with self._reporting("The training cameras are not shown"):
                    self._cameras = training_cameras(job.views("train"))
            if self._stopped.wait(LOOK_SECONDS):
                return

    def _work(self) -> bool:
        """Does a little for each tab. Returns whether any has more to do."""
        clients = self._server.get_clients()
        self._tabs = {number: self._tabs.get(number) or Tab(client) for number, client in clients.items()}
        is_busy = False
        for tab in self._tabs.values():
            with self._reporting("A tab's picture has failed"):
                is_busy |= tab.work(self._follower.job, self._cameras)
        return is_busy

    @contextmanager
    def _reporting(self, what: str) -> Iterator[None]:
        """The viewer outlives any error, and prints each once."""
        try:
            yield
        except Exception as error:
            if (message := f"{what}: {error}") not in self._reported:
                self._reported.add(message)
                print(message, file=sys.stderr)


def _describe(job: RadianceField | None) -> str:
    if job is None:
        return "none"
    step, _, total, _ = job.progress
    return f"step {step:,}" + (f" of {total:,}" if total else "")
