import os
import signal
from functools import partial

import pytest

from launcher import UserError, map_shards
from tests.support.cluster import cluster_with


def check(shard):
    if shard == 2:
        raise UserError("shard 2 is bad")
    return shard


def die_once(folder, shard):
    if shard == 1 and not (folder / "died").exists():
        (folder / "died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return shard, os.environ.get("SLURM_ARRAY_JOB_ID")


def test_local_results_come_in_order_and_errors_come_through(tmp_path, capsys):
    assert map_shards(abs, range(0, -9, -1), workers=2) == list(range(9))
    assert "Working: 9 of 9" in capsys.readouterr().err
    with pytest.raises(UserError, match="shard 2 is bad"):
        map_shards(check, range(4), workers=2)
    with pytest.raises(UserError, match="A worker process died"):
        map_shards(partial(die_once, tmp_path), range(4), workers=2)


@pytest.mark.slurm
def test_an_array_runs_a_lost_task_again(cluster, tmp_path):
    on_slurm = partial(map_shards, cluster=os.environ["LAUNCHER_CLUSTER"], folder=tmp_path)
    (first, array), (second, _), (third, same_array) = on_slurm(partial(die_once, tmp_path), range(3))
    assert (first, second, third) == (0, 1, 2) and array == same_array is not None and (tmp_path / "died").exists()
    with pytest.raises(UserError, match=r"^shard 2 is bad$"):
        on_slurm(check, range(4), workers=2)


@pytest.mark.slurm
@pytest.mark.long
@pytest.mark.parametrize("limit", ["MaxArraySize=2", "MaxArraySize=0"])
def test_an_array_is_no_longer_than_the_site_allows(tmp_path, limit):
    with cluster_with(limit):
        assert map_shards(abs, [0, -1, -2], cluster=os.environ["LAUNCHER_CLUSTER"], folder=tmp_path) == [0, 1, 2]
