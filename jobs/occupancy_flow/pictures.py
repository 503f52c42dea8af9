"""Pictures of the map, the truth and a prediction."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jobs.occupancy_flow.raster.grids import Waypoints
from jobs.occupancy_flow.storage import published
from launcher import UserError

_OBSERVED, _OCCLUDED = np.array([0.35, 0.8, 1.0]), np.array([1.0, 0.45, 0.15])
_MAP_BRIGHTNESS = 0.4
_PANEL_PIXELS = 256
_GAP_PIXELS = 4
_FRAME_MILLISECONDS = 500


def _as_array(values: object) -> np.ndarray:
    return np.asarray(values.detach().float().cpu() if hasattr(values, "detach") else values, np.float32)


def flow_colours(flow: np.ndarray, full_speed: float) -> np.ndarray:
    """White when still. The hue is the direction of travel: right is red, up is yellow-green and left is cyan."""
    dx, dy = np.moveaxis(flow, -1, 0)
    sixths = np.arctan2(dy, -dx)[..., None] * (3 / np.pi)  # Flow points backward, and rows run down.
    hue = (abs((sixths + [0, 4, 2]) % 6 - 3) - 1).clip(0, 1)  # noqa: RUF005
    return 1 - (np.hypot(dx, dy) / full_speed).clip(0, 1)[..., None] * (1 - hue)


def _painted(picture: np.ndarray, colour: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    return picture + (colour - picture) * opacity.clip(0, 1)[..., None]


def _panel(picture: np.ndarray, label: str) -> np.ndarray:
    image = Image.fromarray((np.nan_to_num(picture) * 255).round().astype(np.uint8))
    zoom = max(_PANEL_PIXELS // max(image.size), 1)
    image = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
    ImageDraw.Draw(image).text((5, 3), label, "white", ImageFont.load_default(14), stroke_width=2, stroke_fill="black")
    return np.pad(np.asarray(image), [(_GAP_PIXELS // 2,) * 2] * 2 + [(0, 0)], constant_values=255)


def _panels(road_map: object, truth: Waypoints | None, prediction: Waypoints | None) -> np.ndarray:
    """[views, waypoints, height, width, 3]. With neither truth nor prediction, the map alone."""
    road = _as_array(road_map).transpose(1, 2, 0)
    dimmed, rows = road * _MAP_BRIGHTNESS, []
    for name, grids in (("Truth", truth), ("Prediction", prediction)):
        if grids is None:
            continue
        observed, occluded, flow = map(_as_array, grids[:3])
        occupancy = _painted(_painted(dimmed, _OCCLUDED, occluded), _OBSERVED, observed)
        motion = _painted(dimmed, flow_colours(flow, full_speed=max(road.shape) / 12), observed + occluded)
        for view, pictures in (("occupancy", occupancy), ("flow", motion)):
            rows.append([_panel(picture, f"{name}: {view}, waypoint {k}") for k, picture in enumerate(pictures, 1)])
    return np.array(rows or [[_panel(road, "Map")]])


def draw(
    road_map: object, truth: Waypoints | None, prediction: Waypoints | None, columns: int | None = None
) -> np.ndarray:
    """One scene as a uint8 RGB sheet: a row for each view, and a column for each waypoint, or for `columns` of them.

    `road_map` is [3, H, W] from 0 to 1. Arrays or tensors will do. Observed vehicles are blue, occluded ones orange.
    """
    panels = _panels(road_map, truth, prediction)
    count = panels.shape[1]
    shown = np.unique(np.linspace(0, count - 1, columns or count).round().astype(int))
    return np.vstack([np.hstack(list(row[shown])) for row in panels])


def save_picture(path: Path, road_map: object, truth: Waypoints | None, prediction: Waypoints | None) -> None:
    """A PNG of the sheet, or a GIF with a frame for each waypoint."""
    kind = path.suffix.lower()
    if kind not in (".png", ".gif"):
        raise UserError(f"{path} names no kind of picture that is drawn here. End the name in .png or .gif.")
    with published(path) as file:
        if kind == ".png":
            Image.fromarray(draw(road_map, truth, prediction)).save(file, "PNG")
            return
        first, *rest = (
            Image.fromarray(np.hstack(list(views))) for views in _panels(road_map, truth, prediction).swapaxes(0, 1)
        )
        first.save(file, "GIF", save_all=True, append_images=rest, duration=_FRAME_MILLISECONDS, loop=0)
