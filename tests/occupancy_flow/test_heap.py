import resource

from tests.occupancy_flow.test_job import make_job


def page_faults_of_a_step():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    activations = [bytearray(2**23) for _ in range(16)]
    del activations
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def test_a_step_reuses_the_memory_of_the_one_before():
    make_job()
    page_faults_of_a_step()
    assert page_faults_of_a_step() < 2**23 // resource.getpagesize()
