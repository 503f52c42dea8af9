import pytest
import torch


@pytest.fixture(autouse=True)
def own_arithmetic():
    """A Trainer in this process sets these for good."""
    with torch.backends.cudnn.flags(allow_tf32=True):
        yield
    torch.use_deterministic_algorithms(False)
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture
def two_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("this needs a second GPU")


@pytest.fixture(params=[1, 2])
def gpus(request):
    if request.param == 2:
        request.getfixturevalue("two_gpus")
    return request.param
