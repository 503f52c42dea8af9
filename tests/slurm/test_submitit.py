"""Each use of what submitit does not document. If one of these fails, its new version needs a look."""

import inspect
import operator
from functools import partial

import pytest
import submitit

from launcher.slurm.submitit_internals import REFUSALS, EditingExecutor, read_result, read_task, task_file
from tests.support.waiting import wait_until


class Editor(EditingExecutor):
    @classmethod
    def affinity(cls):
        return 2

    def edit_script(self, text):
        return text.replace("#!/bin/bash\n", "#!/bin/bash\n#SBATCH --hold\n")


def test_the_script_ends_with_the_folder_which_the_supervisor_reads_from_there(tmp_path):
    script = Editor(tmp_path, python="PYTHON").script()
    assert "#SBATCH --hold" in script and "--array" not in script
    assert script.split()[-5:] == ["PYTHON", "-u", "-m", "submitit.core._submit", str(tmp_path)]
    assert "#SBATCH --array=0-2%3" in Editor(tmp_path).script(tasks=3)


def test_the_methods_that_we_override_or_call_keep_their_arguments():
    assert list(inspect.signature(submitit.SlurmExecutor._make_submission_file_text).parameters) == [
        "self",
        "command",
        "uid",
    ]
    assert list(inspect.signature(submitit.SlurmExecutor._submit_command).parameters) == ["self", "command"]


@pytest.mark.slurm
@pytest.mark.parametrize("count", [1, 2])
def test_what_is_submitted_is_edited_and_its_tasks_and_results_can_be_read(cluster, tmp_path, count):
    executor, tasks = Editor(tmp_path), [partial(operator.mul, 7, factor) for factor in range(count)]
    jobs = executor.submit_array_as_is(tasks) if count > 1 else [executor.submit(tasks[0])]
    assert cluster.job(jobs[0].job_id, "Reason") == "JobHeldUser"
    assert cluster.job(jobs[0].job_id, "Command").startswith(f"{tmp_path}/")  # which tells a run's job from others
    assert [read_task(task_file(str(tmp_path), job.job_id))() for job in jobs] == [0, 7][:count]

    cluster("scontrol", "release", jobs[0].job_id.partition("_")[0])
    wait_until(jobs[-1].paths.result_pickle.exists, "a result")
    assert read_result(jobs[-1]) == ("success", 7 * (count - 1))


@pytest.mark.slurm
def test_a_refusal_is_one_of_the_errors_that_we_catch(cluster, tmp_path):
    executor = Editor(tmp_path)
    executor.update_parameters(partition="nope")
    with pytest.raises(REFUSALS, match="invalid partition"):
        executor.submit(print)
