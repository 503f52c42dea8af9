import subprocess
import sys

import pytest

from jobs.occupancy_flow import task_config
from jobs.occupancy_flow.cli import _task
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.protos import OccupancyFlowTaskConfig
from launcher import UserError
from tests.occupancy_flow.helpers import SMALL


def test_text_messages_and_configs_are_interchangeable():
    expected = TaskConfig(num_waypoints=10, pixels_per_meter=1.7, normalize_sdc_yaw=False)
    message = OccupancyFlowTaskConfig(num_waypoints=10, pixels_per_meter=1.7, normalize_sdc_yaw=False)
    text = "num_waypoints: 10  # a comment\npixels_per_meter: 1.7 normalize_sdc_yaw: false"
    assert task_config(text) == task_config(message) == task_config(expected) == expected
    assert task_config(str(SMALL)) == SMALL


def test_a_task_file_may_come_from_windows(tmp_path):
    (file := tmp_path / "task.txt").write_text("num_waypoints: 10\r\n", encoding="utf-8-sig")
    assert _task(str(file)) == TaskConfig(num_waypoints=10)
    file.write_text("num_waypoints: 10\r\n", encoding="utf-16")
    with pytest.raises(UserError, match=r"task\.txt is not UTF-8"):
        _task(str(file))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("num_waypoint: 8", 'no field named "num_waypoint"'),
        ("num_waypoints: 8 num_waypoints: 10", "multiple"),
        ("num_waypoints: 7", "must be a multiple"),
        ("num_waypoints: 4", "20 steps apart"),
        ("num_waypoints: 0", "num_waypoints is 0"),
        ("num_past_steps: -1", "num_past_steps is -1"),
        ("pixels_per_meter: nan", "pixels_per_meter is nan"),
    ],
)
def test_an_impossible_config_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        task_config(text)


def test_reading_and_help_need_no_torch_and_leave_protobufs_default_pool_alone(real_python):
    code = (
        "import sys, jobs.occupancy_flow.cli; from jobs.occupancy_flow import ground_truth, read_scenes;"
        "from jobs.occupancy_flow.womd.protos import Scenario, descriptor_pool;"
        "assert 'torch' not in sys.modules and Scenario.DESCRIPTOR.file.pool is not descriptor_pool.Default()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
