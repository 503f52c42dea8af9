"""Kernels that torch has for CUDA alone, made of others. They stand above autograd, which so finds their gradients."""

import torch

_library = torch.library.Library("aten", "IMPL")


def register():
    _library.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradCUDA")
    _library.impl("_thnn_fused_gru_cell", gru_cell, "AutogradCUDA")


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    input_reset, input_keep, input_new = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_keep + hidden_keep).sigmoid() * (hidden - new), new


def _biased(gates, bias):
    return gates if bias is None else gates + bias
