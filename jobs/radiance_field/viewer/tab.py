"""One tab of a browser: its own controls, training cameras and stream of frames."""

import math
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import viser
from viser.transforms import SO3

from jobs.radiance_field.job import RadianceField
from jobs.radiance_field.viewer.frames import Camera, Frame, Shot
from jobs.radiance_field.views import Views

FEWEST_ROWS, MOST_ROWS, MOST_COLUMNS = 64, 1080, 4096
MOST_CAMERAS = 200
THUMBNAIL_PIXELS = 64
RETRY_SECONDS = 2.0
OVERVIEW_ANGLE = 0.8
# These three are in units of params.bound.
OVERVIEW_POSITION = np.array([2.4, 2.4, 1.7])
CAMERA_SIZE = 0.08
NEAREST_CAMERA = 0.6  # the photo of a nearer one would cover the render

_FLIP = np.diag([1.0, -1.0, -1.0])  # viser's cameras look along +z with +y down, and ours along -z with +y up


class TrainingCamera(NamedTuple):
    position: np.ndarray
    rotation: np.ndarray  # as viser has it
    angle: float  # across the height
    aspect: float
    thumbnail: np.ndarray


def training_cameras(views: Views) -> list[TrainingCamera]:
    height, width = views.size
    angle = _widened(views.field_of_view, height / width)
    every, stride = math.ceil(len(views) / MOST_CAMERAS), math.ceil(max(views.size) / THUMBNAIL_PIXELS)
    return [
        TrainingCamera(pose[:3, 3], pose[:3, :3] @ _FLIP, angle, width / height, image[::stride, ::stride].copy())
        for pose, image in zip(views.poses[::every].double().numpy(), views.images[::every].numpy(), strict=True)
    ]


class Tab:
    def __init__(self, client: viser.ClientHandle) -> None:
        self._client, gui = client, client.gui
        self._picture = gui.add_text("Picture", "none", disabled=True)
        self._shows_depth = gui.add_checkbox("Depth", False)  # viser's lists flicker on an upright phone
        self._rows = gui.add_slider("Rows at rest", min=FEWEST_ROWS, max=MOST_ROWS, step=8, initial_value=400)
        self._shows_cameras = gui.add_checkbox("Cameras", True, hint="Of the training. Click one to go there.")
        gui.add_button("Back to the overview").on_click(self._go_to_overview)
        self._bound = RadianceField.Params().bound
        self._cameras: list[TrainingCamera] = []
        self._frustums: list[viser.CameraFrustumHandle] = []
        self._camera: Camera | None = None
        self._frames: Iterator[Frame | bool]
        self._retry_time = 0.0

    def work(self, job: RadianceField | None, cameras: list[TrainingCamera]) -> bool:
        """Does a little. Returns whether there is more to do."""
        own = self._client.camera
        if job is None:
            self._clear("none")
            self._show_cameras([])
            return False
        if not (own.image_width and own.image_height) or time.monotonic() < self._retry_time:
            return False
        try:
            self._bound = job.params.bound
            self._show_cameras(cameras)
            return self._render(job)
        except Exception as error:
            self._retry_time = time.monotonic() + RETRY_SECONDS
            self._clear(f"failed: {error}")
            raise

    def _clear(self, why: str) -> None:
        if self._picture.value != why:
            self._client.scene.set_background_image(None)
        self._camera, self._picture.value = None, why

    def _render(self, job: RadianceField) -> bool:
        own = self._client.camera
        pose = np.column_stack([SO3(own.wxyz).as_matrix() @ _FLIP, own.position])
        # The page sends whatever is typed beside the slider, and a window may have any shape.
        rows = min(max(self._rows.value, FEWEST_ROWS), MOST_ROWS, math.ceil(MOST_COLUMNS / own.aspect))
        angle = _widened(own.fov, own.aspect)
        shot = Shot(tuple(map(tuple, pose.round(4).tolist())), angle, own.aspect, int(rows), self._shows_depth.value)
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

    def _show_cameras(self, cameras: list[TrainingCamera]) -> None:
        if cameras is not self._cameras:
            while self._frustums:
                self._frustums.pop().remove()
            self._cameras, self._frustums = cameras, [self._add_frustum(*each) for each in enumerate(cameras)]
        position, nearest = self._client.camera.position, NEAREST_CAMERA * self._bound
        for frustum in self._frustums:
            frustum.visible = self._shows_cameras.value and math.dist(frustum.position, position) > nearest

    def _add_frustum(self, index: int, camera: TrainingCamera) -> viser.CameraFrustumHandle:
        frustum = self._client.scene.add_camera_frustum(
            f"/camera-{index}",
            camera.angle,
            camera.aspect,
            scale=CAMERA_SIZE * self._bound,
            thickness=1.5,
            thickness_units="screen",
            color=(240, 130, 30),
            image=camera.thumbnail,
            wxyz=SO3.from_matrix(camera.rotation).wxyz,
            position=camera.position,
            visible=False,
        )
        frustum.on_click(partial(self._go_to_camera, camera))
        return frustum

    def _go_to_camera(self, camera: TrainingCamera, _event: object) -> None:
        _, down, forward = camera.rotation.T
        # The orbit is then about a point as far off as the scene's middle.
        target = camera.position + forward * max(float(np.linalg.norm(camera.position)), 0.1)
        self._look(camera.position, target, -down, camera.angle, camera.aspect)

    def _go_to_overview(self, _event: object) -> None:
        self._look(self._bound * OVERVIEW_POSITION, np.zeros(3), np.array([0.0, 0.0, 1.0]), OVERVIEW_ANGLE, 0)

    def _look(self, position: np.ndarray, target: np.ndarray, up: np.ndarray, angle: float, aspect: float) -> None:
        """A window that is narrower than `aspect` gets a wider angle, so that it shows all that the camera saw."""
        own = self._client.camera
        with self._client.atomic():
            own.up_direction, own.position, own.look_at = up, position, target
            own.fov = _widened(angle, max(1.0, aspect / own.aspect))


def _widened(angle: float, factor: float) -> float:
    """The field of view of a picture that is `factor` times as wide."""
    return 2 * math.atan(math.tan(angle / 2) * factor)
