"""The map and its traffic lights as a picture on the task's grid, in STrajNet's colours."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from jobs.occupancy_flow.raster.view import EgoView, to_cells
from jobs.occupancy_flow.womd.scene import LIGHT_STATES, Road

Colour = tuple[int, ...]


class _Line(NamedTuple):
    colour: Colour
    width_meters: float
    dash_and_gap_meters: tuple[float, float] | None = None


_GREY, _WHITE, _YELLOW, _OLIVE = (146, 149, 145), (255, 255, 255), (255, 255, 20), (191, 191, 0)
_LINES: dict[int, _Line] = {
    Road.UNDEFINED_LANE: _Line(_GREY, 4.9),
    Road.FREEWAY: _Line(_GREY, 4.9),
    Road.SURFACE_STREET: _Line(_GREY, 4.9),
    Road.BIKE_LANE: _Line(_GREY, 3.5),
    Road.UNKNOWN_LINE: _Line(_WHITE, 0.35),
    Road.BROKEN_WHITE: _Line(_WHITE, 0.7, (2.5, 1.2)),
    Road.SOLID_WHITE: _Line(_WHITE, 0.7),
    Road.DOUBLE_WHITE: _Line(_WHITE, 0.7),
    Road.BROKEN_YELLOW: _Line(_YELLOW, 1.4, (5.0, 2.2)),
    Road.BROKEN_DOUBLE_YELLOW: _Line(_YELLOW, 0.7, (2.5, 1.2)),
    Road.SOLID_YELLOW: _Line(_YELLOW, 0.7),
    Road.SOLID_DOUBLE_YELLOW: _Line(_YELLOW, 1.0),
    Road.PASSING_DOUBLE_YELLOW: _Line(_YELLOW, 0.5, (0.6, 0.9)),
    Road.UNKNOWN_EDGE: _Line(_OLIVE, 1.6),
    Road.BOUNDARY: _Line(_OLIVE, 1.6),
    Road.MEDIAN: _Line(_OLIVE, 1.6),
}
THINNEST_LINE_METERS = min(line.width_meters for line in _LINES.values())
_AREAS: dict[int, Colour] = {
    Road.CROSSWALK: (0, 0, 255, 178),
    Road.SPEED_BUMP: (255, 128, 0, 178),
    Road.DRIVEWAY: (0, 128, 128, 178),
}
_STOP_SIGN, _STOP_SIGN_METERS = (255, 0, 0), 6.9
# Stop is pink, to tell it from a stop sign. Unknown states are not drawn.
_LIGHT_COLOURS = (255, 0, 128), (255, 190, 80), (0, 255, 0)
_LIGHTS = {state: colour for states, colour in zip(LIGHT_STATES, _LIGHT_COLOURS, strict=True) for state in states}
_LIGHT_METERS = 3.0
_MARGIN_METERS = 4.0  # More than half of the widest mark.


class _Canvas:
    """Points are complex numbers: the pixel's column, plus its row times i."""

    def __init__(self, view: EgoView, oversampling: int) -> None:
        height, width = view.config.grid_shape
        self.image = Image.new("RGB", (width * oversampling, height * oversampling))
        self._view, self._oversampling = view, oversampling
        self._opaque, self._blending = ImageDraw.Draw(self.image), ImageDraw.Draw(self.image, "RGBA")
        self._pixels_per_meter = view.config.pixels_per_meter * oversampling

    def points(self, world_xy: np.ndarray) -> np.ndarray:
        column, row = to_cells(*self._view.place(*world_xy.T), self._view.config)
        # Pillow's pixel n reaches from n to n + 1, while cell n is centred on n.
        return (column + 1j * row + (0.5 + 0.5j)).astype(np.complex128) * self._oversampling

    def sides(self, points: np.ndarray) -> np.ndarray:
        """A bit for each side of the picture that a point lies well beyond."""
        margin, (width, height) = _MARGIN_METERS * self._pixels_per_meter, self.image.size
        x, y = points.real, points.imag
        return (x < -margin) | (x > width + margin) << 1 | (y < -margin) << 2 | (y > height + margin) << 3

    def dots(self, centres: np.ndarray, width_meters: float, colour: Colour) -> None:
        corner = max(width_meters * self._pixels_per_meter - 1, 1) / 2 * np.array([-1 - 1j, 1 + 1j])
        for box in np.rint((centres[:, None] - (0.5 + 0.5j) + corner).view(np.float64)).tolist():
            self._opaque.ellipse(box, colour)

    def area(self, points: np.ndarray, colour: Colour) -> None:
        if len(points) > 2:
            self._blending.polygon(points.view(np.float64).tolist(), colour)

    def line(self, points: np.ndarray, sides: np.ndarray, style: _Line) -> None:
        """Resampled by length, so that the picture does not depend on the spacing of the data's points.

        A map has hundreds of short lines, so this avoids `diff` and `linspace`, which are slow to call.
        """
        shown = (sides[:-1] & sides[1:] == 0).nonzero()[0]
        if not len(shown):
            return
        meters = np.zeros(len(points))
        meters[1:] = abs(points[1:] - points[:-1]).cumsum() / self._pixels_per_meter
        start, end = meters.item(shown[0]), meters.item(shown[-1] + 1)
        width = max(round(style.width_meters * self._pixels_per_meter), 1)
        if style.dash_and_gap_meters:
            dash, period = style.dash_and_gap_meters[0], sum(style.dash_and_gap_meters)
            marks = np.arange(start // period * period, end, period)[:, None] + [0, dash]
            for ends in np.interp(marks, meters, points).view(np.float64).tolist():
                self._opaque.line(ends, style.colour, width)
            return
        count = int((end - start) / 2) + 1
        marks = np.arange(count + 1.0) * ((end - start) / count) + start
        marks[-1] = end
        path = np.interp(marks, meters, points)
        self._opaque.line(path.view(np.float64).tolist(), style.colour, width)
        # Pillow truncates the points to pixels, and leaves a wedge open on the outside of each bend.
        pixels = np.floor(path.view(np.float64)).view(np.complex128)
        legs = pixels[1:] - pixels[:-1]
        bends = legs[1:] * legs[:-1].conj()
        joints = path[1:-1][abs(np.arctan2(bends.imag, bends.real)) * width / 2 > 0.9]
        if len(joints):
            self.dots(joints, style.width_meters - 1 / self._pixels_per_meter, style.colour)


def _features(view: EgoView, canvas: _Canvas) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """The type, points and sides of each feature that may show, lanes first."""
    road = view.scene.road
    if not len(road.id):
        return
    points = canvas.points(road.xy)
    sides = canvas.sides(points)
    starts = np.flatnonzero(np.r_[True, (np.diff(road.id) != 0) | (np.diff(road.type) != 0)])
    ends = np.append(starts[1:], len(points))
    shown = np.bitwise_and.reduceat(sides, starts) == 0
    for kind, start, end in sorted(np.column_stack([road.type[starts], starts, ends])[shown].tolist()):
        yield kind, points[int(start) : int(end)], sides[int(start) : int(end)]


def draw_map(view: EgoView, antialias: bool = True) -> np.ndarray:
    """[3, H, W] uint8."""
    oversampling = 2 if antialias else 1  # Pillow does not antialias, so it draws larger and the picture is reduced.
    canvas = _Canvas(view, oversampling)
    for kind, points, sides in _features(view, canvas):
        if kind in _LINES:
            canvas.line(points, sides, _LINES[kind])
        elif kind in _AREAS:
            canvas.area(points, _AREAS[kind])
        elif kind == Road.STOP_SIGN:
            canvas.dots(points[:1], _STOP_SIGN_METERS, _STOP_SIGN)
    lights = canvas.points(view.scene.lights.xy)
    for centre, state, sides in zip(lights, view.scene.lights.state, canvas.sides(lights), strict=True):
        if state in _LIGHTS and not sides:
            canvas.dots(centre[None], _LIGHT_METERS, _LIGHTS[state])
    return np.asarray(canvas.image.reduce(oversampling)).transpose(2, 0, 1).copy()
