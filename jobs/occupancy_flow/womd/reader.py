"""Scenes from record files of either kind."""

from collections.abc import Iterator
from contextlib import suppress

from google.protobuf.message import DecodeError

from jobs.occupancy_flow.womd.example import parse_example
from jobs.occupancy_flow.womd.files import Paths, find_files
from jobs.occupancy_flow.womd.protos import Example, Scenario
from jobs.occupancy_flow.womd.records import Place, Skips, read_records
from jobs.occupancy_flow.womd.scenario import parse_scenario, window_steps
from jobs.occupancy_flow.womd.scene import Scene


def parse_scene(place: Place, data: bytes) -> Scene:
    """The scene in a tf.Example or a Scenario."""
    try:
        with suppress(DecodeError):
            if features := {entry.key: entry.value for entry in Example.FromString(data).features.feature}:
                return parse_example(features)
        with suppress(DecodeError):
            if (scenario := Scenario.FromString(data)).tracks and isinstance(scenario.scenario_id, str):
                return parse_scenario(scenario, place.window)
    except ValueError as error:
        raise place.bad(error) from None
    raise place.bad("it is neither a tf.Example nor a Scenario of the motion dataset")


def scene_places(place: Place, data: bytes) -> list[Place]:
    """A place for each scene of a record: one, or the windows of a 20-second scene."""
    with suppress(DecodeError):
        if windows := window_steps(Scenario.FromString(data)):
            return [place._replace(window=window) for window in range(len(windows))]
    return [place]


def read_scenes(paths: Paths, *, skip_bad: bool = False) -> Iterator[Scene]:
    """The scenes in files, folders, globs or `name@1000`, plain or gzip, with their checksums verified.

    A bad record raises `UserError`. With `skip_bad`, bad records are left out, and logged with their count at the end.
    """
    skips = Skips(skip_bad)
    for path in find_files(paths):
        for record, data in read_records(path, skips):
            for place in scene_places(record, data):
                with skips.guard():
                    yield parse_scene(place, data)
    skips.report()
