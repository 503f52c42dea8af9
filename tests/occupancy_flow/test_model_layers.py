"""Each rewritten layer against the plain operation that it stands for."""

import pytest
import torch
import torch.nn.functional as F

from jobs.occupancy_flow.models.strajnet.decoder import Readout, Skip, Up
from jobs.occupancy_flow.models.strajnet.flow_attention import FlowGuidedAttention, relative_bias, sample
from jobs.occupancy_flow.models.strajnet.swin import Block, WindowAttention, centre


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def grid_sample(maps, row, column):
    """torch's own reading of [n, channels, rows, columns] at the points [n, a, b]."""
    grid = torch.stack([column / (maps.shape[3] - 1), row / (maps.shape[2] - 1)], -1)
    return F.grid_sample(maps, 2 * grid - 1, align_corners=True)


def with_gradients(result, x, layer):
    """The result, and the gradients of the input and the parameters for a fixed, uneven gradient of the result."""
    gradient = torch.arange(result.numel()).view(result.shape).sin().to(result.dtype)
    return result, *torch.autograd.grad(result, (x, *layer.parameters()), gradient)


def plain_up(up, x):
    return F.elu(up.conv(F.interpolate(x, scale_factor=2)))


@pytest.mark.parametrize("size", [(4, 6), (1, 3)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_up_is_nearest_upsampling_and_a_convolution(size, layout):
    up, x = Up(5, 3), torch.randn(2, 5, *size).contiguous(memory_format=layout).requires_grad_()
    (result,) = up([x])
    torch.testing.assert_close(with_gradients(result, x, up), with_gradients(plain_up(up, x), x, up))


def test_up_follows_autocast_in_both_passes():
    up, x = Up(16, 24), torch.randn(2, 16, 4, 6, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        (result,) = up([x])
    assert result.dtype is torch.bfloat16
    # By norms, since a single sum can nearly cancel, and processors differ in how they round on the way.
    for ours, exact in zip(with_gradients(result, x, up), with_gradients(plain_up(up, x), x, up), strict=True):
        assert (ours - exact).norm() < 3 * torch.finfo(torch.bfloat16).eps * exact.norm()


def test_readout_is_a_convolution():
    readout, x = Readout(5), torch.randn(2, 5, 4, 6, requires_grad=True)
    plain = F.conv2d(x, readout.weight, readout.bias, padding=1)
    torch.testing.assert_close(with_gradients(readout(x), x, readout), with_gradients(plain, x, readout))


@pytest.mark.parametrize("waypoints", [1, 5, 8])
def test_skip_is_a_convolution_along_copies_of_the_map(waypoints):
    skip, features = Skip(5, 3, waypoints), torch.randn(2, 4, 6, 5)
    torch.nn.init.normal_(skip.bias)
    maps = torch.randn(2, 3, waypoints, 4, 6)
    copies = features.permute(0, 3, 1, 2)[:, :, None].expand(-1, -1, waypoints, -1, -1)
    padded = F.pad(copies, (0, 0, 0, 0, (waypoints - 1) // 2, waypoints // 2))
    expected = maps + F.elu(F.conv3d(padded, skip.taps.permute(2, 1, 0)[..., None, None], skip.bias))
    torch.testing.assert_close(torch.stack(skip(maps.unbind(2), features), 2), expected)


@pytest.mark.parametrize(
    ("size", "shifted", "window", "shift"),
    [((8, 12), False, (4, 4), (0, 0)), ((8, 12), True, (4, 4), (2, 2)), ((4, 6), True, (4, 3), (0, 1))],
)
def test_window_attention_is_full_attention_masked_to_windows(size, shifted, window, shift):
    attention, x = WindowAttention(6, 2, size, 4, shifted), torch.randn(2, *size, 6)
    torch.nn.init.normal_(attention.bias_table)
    cell = torch.cartesian_prod(*map(torch.arange, size))
    window, shift = torch.tensor(window), torch.tensor(shift)
    home = (cell - shift) // window
    apart = (cell[:, None] - cell).clamp(1 - window, window - 1) + window - 1
    bias = attention.bias_table.view(2, *(2 * window - 1))[:, apart[..., 0], apart[..., 1]]
    bias = bias.where((home[:, None] == home).all(-1), -torch.inf)

    query, key, value = attention.qkv(x).view(2, -1, 3, 2, 3).permute(2, 0, 3, 1, 4)
    attended = (query @ key.mT / 3**0.5 + bias).softmax(-1) @ value
    torch.testing.assert_close(attention(x), attention.out(attended.transpose(1, 2).reshape(x.shape)))


def test_cropping_before_the_last_mlp_equals_cropping_after_it():
    block, x = Block(WindowAttention(6, 2, (8, 8), 4, True), 6, drop_path=0, crop=True), torch.randn(2, 8, 8, 6)
    early = block(x)
    block.crop = False
    torch.testing.assert_close(early, centre(block(x)))


def test_sample_reads_rows_and_columns_as_grid_sample_does():
    maps = torch.randn(2, 4, 7, 3)
    row, column = (10 * torch.rand(2, 2, 50) - 2).requires_grad_().unbind()
    ours = sample(maps, row, column)
    theirs = grid_sample(maps.permute(0, 3, 1, 2), row[:, None], column[:, None])[:, :, 0].mT
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), (row, column)) for result in (ours, theirs)))


def test_relative_bias_is_read_from_the_centre_of_its_table():
    table, (row, column) = torch.randn(3, 7, 9), 6 * torch.rand(2, 1, 3, 11) - 1
    cell = torch.cartesian_prod(torch.arange(4), torch.arange(5))
    expected = grid_sample(table[:, None], cell[:, :1] - row[0, :, None] + 3, cell[:, 1:] - column[0, :, None] + 4)
    torch.testing.assert_close(relative_bias(table, row, column)[0], expected[:, 0])


def test_flow_guided_attention_without_offsets_is_ordinary_attention():
    layer, x = FlowGuidedAttention(12, 3, (4, 5)), torch.randn(2, 4, 5, 12)
    for parameter in (layer.offset_out.weight, layer.bias_table, layer.embed_offset.bias):
        torch.nn.init.zeros_(parameter)
    plain = torch.nn.MultiheadAttention(12, 3, batch_first=True)
    plain.in_proj_weight.data = torch.cat([layer.query.weight, layer.key_value.weight])
    plain.in_proj_bias.data = torch.cat([layer.query.bias, layer.key_value.bias])
    plain.out_proj = layer.out
    cells = x.flatten(1, 2)
    torch.testing.assert_close(layer(x)[:, 1], cells + plain(cells, cells, cells)[0])


def test_sampled_offsets_matter():
    layer, x = FlowGuidedAttention(12, 3, (4, 5)), torch.randn(2, 4, 5, 12)
    # Leave sampling as the only way for an offset to reach the output.
    for parameter in (layer.bias_table, layer.embed_offset.weight):
        torch.nn.init.zeros_(parameter)
    before = layer(x)
    assert torch.autograd.grad(before.square().sum(), layer.offset_out.weight)[0].abs().min() > 1e-3
    layer.offset_out.weight.data.neg_()
    assert (layer(x) - before).abs().max() > 0.01


def test_a_compiled_upsampling_has_the_same_gradients():
    up, x = Up(5, 3), torch.randn(2, 5, 4, 6, requires_grad=True)

    def loss(x):
        return sum(each.square().sum() for each in up([x]))

    compiled, inputs = torch.compile(loss, backend="eager", fullgraph=True), (x, *up.parameters())
    torch.testing.assert_close(torch.autograd.grad(compiled(x), inputs), torch.autograd.grad(loss(x), inputs))
