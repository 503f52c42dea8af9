import pytest
import torch


@pytest.fixture(autouse=True)
def own_settings_of_torch():
    """A Trainer in this process changes them for good."""
    yield
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = True, False
    torch.use_deterministic_algorithms(False)
    torch.backends.cuda.matmul.allow_tf32 = False
    if torch.cuda.is_initialized():
        torch.cuda.set_sync_debug_mode("default")
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(params=[1, 2])
def gpus(request):
    if request.param > torch.cuda.device_count():
        pytest.skip("this needs a second GPU")
    return request.param
