"""The page: its controls, the training cameras, and a stream of frames for each browser."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from io import StringIO

import numpy as np
import viser
from viser.transforms import SO3

from jobs.radiance_field.job import RadianceField
from jobs.radiance_field.viewer.following import Follower
from jobs.radiance_field.viewer.frames import Camera, Frame, Shot
from launcher import UserError

LOOK_SECONDS = 2.0
IDLE_SECONDS = 0.02
MOST_CAMERAS = 200
THUMBNAIL_PIXELS = 64

_FIRST_POSITION = np.array([2.4, 2.4, 1.7])  # in units of params.bound
_FLIP = np.diag([1.0, -1.0, -1.0])  # viser's cameras look along +z with +y down, and ours along -z with +y up


class Viewer:
    def __init__(self, follower: Follower, host: str, port: int) -> None:
        self._follower = follower
        with redirect_stdout(StringIO()):  # its banner would stand before ours
            self._server = server = viser.ViserServer(host, port, label=follower.folder.name, verbose=False)
        self.port = server.get_port()
        server.gui.configure_theme(show_share_button=False, show_logo=False)  # the button opens a public tunnel
        server.initial_camera.position, server.initial_camera.fov = 1.5 * _FIRST_POSITION, 0.8  # until params are known
        self._checkpoint = server.gui.add_text("Checkpoint", "none yet", disabled=True)
        self._show = server.gui.add_dropdown("Show", ("colour", "depth"))
        self._rows = server.gui.add_slider("Rows at rest", min=64, max=1080, step=8, initial_value=400)
        self._cameras = server.scene.add_frame("/cameras", show_axes=False)
        self._shows_cameras = server.gui.add_checkbox("Cameras", True, hint="Of the training. Click one to go there.")
        self._shows_cameras.on_update(lambda _: setattr(self._cameras, "visible", self._shows_cameras.value))
        self._browsers: dict[int, _Browser] = {}
        self._shown: RadianceField | None = None

    def serve(self) -> None:
        next_look = 0.0
        with suppress(KeyboardInterrupt):
            while True:
                if time.monotonic() >= next_look:
                    self._follow()
                    next_look = time.monotonic() + LOOK_SECONDS
                if not (self._shown and self._work(self._shown)):
                    time.sleep(IDLE_SECONDS)

    def _follow(self) -> None:
        try:
            self._follower.look()
        except (UserError, OSError) as error:  # the run may prune a checkpoint while it is being read
            print(f"The last weights stay on show: {error}", file=sys.stderr)
        if (job := self._follower.job) is None or job is self._shown:
            return
        if self._shown is None:
            self._server.initial_camera.position = job.params.bound * _FIRST_POSITION
            self._add_cameras(job)
        self._shown, (step, _, total, _) = job, job.progress
        self._checkpoint.value = f"step {step:,}" + (f" of {total:,}" if total else "")

    def _work(self, job: RadianceField) -> bool:
        """Does a little for each browser. Returns whether any has more to do."""
        clients = self._server.get_clients()
        self._browsers = {number: self._browsers.get(number) or _Browser(each) for number, each in clients.items()}
        busy = [each.work(job, self._rows.value, self._show.value == "depth") for each in self._browsers.values()]
        return any(busy)

    def _add_cameras(self, job: RadianceField) -> None:
        try:
            views = job.views("train")
        except UserError as error:
            print(f"The training cameras are not shown: {error}", file=sys.stderr)
            return
        height, width = views.size
        angle = 2 * math.atan(math.tan(views.field_of_view / 2) * height / width)
        stride = math.ceil(max(views.size) / THUMBNAIL_PIXELS)
        for index in range(0, len(views), math.ceil(len(views) / MOST_CAMERAS)):
            pose = views.poses[index].double().numpy()
            frustum = self._server.scene.add_camera_frustum(
                f"/cameras/{index}",
                angle,
                width / height,
                scale=0.08 * job.params.bound,
                thickness=1.5,
                thickness_units="screen",
                color=(240, 130, 30),
                image=views.images[index, ::stride, ::stride].numpy(),
                wxyz=SO3.from_matrix(pose[:3, :3] @ _FLIP).wxyz,
                position=pose[:3, 3],
            )
            frustum.on_click(self._go_to_camera)

    def _go_to_camera(self, event: viser.SceneNodePointerEvent) -> None:
        self._shows_cameras.value = False  # its own picture would fill the view
        camera, position = event.client.camera, event.target.position
        forward = SO3(event.target.wxyz).as_matrix()[:, 2]
        with event.client.atomic():  # the orbit is then about a point as far off as the scene's middle
            camera.position, camera.look_at = position, position + forward * max(float(np.linalg.norm(position)), 0.1)


class _Browser:
    def __init__(self, client: viser.ClientHandle) -> None:
        self._client = client
        self._picture = client.gui.add_text("Picture", "", disabled=True)
        self._camera: Camera | None = None
        self._frames: Iterator[Frame | bool]

    def work(self, job: RadianceField, rows: int, shows_depth: bool) -> bool:
        own = self._client.camera
        if not (own.image_width and own.image_height):  # a window with no size
            return False
        pose = np.column_stack([SO3(own.wxyz).as_matrix() @ _FLIP, own.position])
        angle = 2 * math.atan(math.tan(own.fov / 2) * own.aspect)
        shot = Shot(tuple(map(tuple, pose.round(4).tolist())), angle, own.aspect, rows, shows_depth)
        if self._camera is None:
            self._camera = Camera(job, shot)
            self._frames = self._camera.frames()
        self._camera.job, self._camera.shot = job, shot
        if isinstance(frame := next(self._frames), bool):
            return frame
        self._client.scene.set_background_image(frame.pixels, "jpeg", jpeg_quality=90, depth=frame.depth)
        rows, columns = frame.depth.shape
        self._picture.value = f"{'sharp' if frame.is_sharp else 'coarse'}, {columns} x {rows}, step {frame.step:,}"
        return True
