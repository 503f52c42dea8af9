import torch


def test_tests_compute_on_one_thread():
    assert torch.get_num_threads() == 1
