"""The stand-in itself: whether it still fits torch, and whether it notices what a GPU would punish."""

import io
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.standin.building import TORCH_RELEASE

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("standin")]


def trained(device):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.LayerNorm(16), nn.Linear(16, 2)
    model, inputs = nn.Sequential(*layers).to(device), torch.randn(8, 1, 4, 4).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(3):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    torch.save(model.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_it_fits_the_private_parts_of_this_torch():
    assert torch.__version__.startswith(f"{TORCH_RELEASE}."), (
        f"The stand-in imitates torch {TORCH_RELEASE} through its private C++. Compare tests/standin with the streams, "
        f"allocators and ProcessGroupNCCL of {torch.__version__}, and then move TORCH_RELEASE."
    )
    weights = trained("cuda:1")
    assert {each.device for each in weights.values()} == {torch.device("cuda:1")}
    torch.testing.assert_close(weights, trained("cpu"), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_give_the_cpus_gradients(kind):
    layer, inputs = kind(2, 3), torch.randn(4, 5, 2)
    gradients = [
        torch.autograd.grad(layer.to(device)(inputs.to(device))[0].sum(), list(layer.parameters()))
        for device in ("cpu", "cuda")
    ]
    torch.testing.assert_close(*gradients, check_device=False)


def test_it_refuses_what_cuda_refuses():
    ones = torch.ones(3, device="cuda")
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            ones + torch.ones(3, device=other)
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(2, device="cuda", generator=torch.Generator())
    if not (child := os.fork()):
        try:
            ones + 1
        except RuntimeError:
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_it_names_a_kernel_that_it_lacks():
    ones = torch.ones(2, 2, device="cuda")
    with pytest.raises(NotImplementedError, match="lacks the kernel aten::batch_norm_stats"):
        torch.batch_norm_stats(ones, 1e-5)


def test_a_queued_copy_has_no_values_until_the_host_has_waited():
    copied = torch.ones(3, device="cuda").to("cpu", non_blocking=True)
    assert copied.isnan().all()
    torch.cuda.synchronize()
    assert copied.tolist() == [1, 1, 1]


@pytest.mark.parametrize(("left_out", "expected"), [(None, []), ("wait", ["race"]), ("record", ["early-free"])])
def test_it_reports_a_missing_wait_and_a_missing_record(standin, left_out, expected):
    side, ones = torch.cuda.Stream(), torch.ones(3, device="cuda")
    if left_out != "wait":
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        ones.sum()
    if left_out != "record":
        ones.record_stream(side)
    del ones
    torch.zeros(3, device="cuda")
    assert [event.kind for event in standin.events("race", "early-free")] == expected
    standin.clear()


def test_its_nccl_looks_like_torchs():
    device = torch.device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    try:
        assert dist.get_backend() == "nccl"
        assert dist.group.WORLD._get_backend(device).get_error().name == "SUCCESS"
        dist.all_reduce(torch.ones(2, device=device))
        dist.barrier()
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(2))
    finally:
        dist.destroy_process_group()
