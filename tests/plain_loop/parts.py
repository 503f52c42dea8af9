"""Small models from ordinary parts. Nothing here knows launcher."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH, CLASSES, TOKENS, IGNORED = 6, 4, 5, -100
CHANGE_AT = 2  # the step at which parameters are made, frozen or unfrozen

CHOICES = {
    "norm": ["none", "layer", "batch", "batch kept by train()", "batch in eval mode"],
    "dropout": [False, True],
    "frozen": ["none", "always", "at first", "later", "until forward thaws it"],
    "shared": [False, True],
    "late": ["none", "none", "lazy", "before_step", "after_step", "forward", "replaced"],
    "adapter": [False, True],
    "checkpointing": ["none", "plain", "reentrant"],
    "labels": ["all", "some", "few"],
    "dtype": ["float32", "float64"],
    "extra_state": [False, True],
}


@dataclass(frozen=True)
class Recipe:
    norm: str
    dropout: bool
    frozen: str
    shared: bool
    late: str
    adapter: bool
    checkpointing: str
    labels: str
    dtype: str
    extra_state: bool

    @property
    def depends_on_the_split(self):
        return self.dropout or self.norm == "batch"


def sentences(recipe, count):
    generator = torch.Generator().manual_seed(count)
    x = torch.randn(count, TOKENS, WIDTH, generator=generator).to(getattr(torch, recipe.dtype))
    y = x[..., :CLASSES].argmax(-1)
    if recipe.labels != "all":
        y[torch.rand(count, TOKENS, generator=generator) < 0.5] = IGNORED
    if recipe.labels == "few":
        y[torch.rand(count, generator=generator) < 0.7] = IGNORED
        y[0, 0] = 0
    return torch.utils.data.TensorDataset(torch.arange(count), x, y)


def trains_body(step):
    """In a step with two updates: first of the head, and then, from a new loss, of the rest."""
    return step % 3 != 1


def fill(module, seed):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(0.5 * torch.randn(parameter.shape, generator=generator))
    return module


class Lazy(nn.LazyLinear):
    def reset_parameters(self):
        if not self.has_uninitialized_params() and self.in_features:
            fill(self, 9)


class Adapter(nn.Module):
    """Folds its trained change into a frozen weight for evaluation, as LoRA layers do."""

    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.empty(WIDTH, WIDTH), requires_grad=False)
        self.change, self.is_folded = nn.Parameter(torch.empty(WIDTH, WIDTH)), False

    def train(self, mode=True):
        if mode == self.is_folded:
            self.base.data += self.change.data * (-1 if mode else 1)
            self.is_folded = not mode
        return super().train(mode)

    def forward(self, x):
        return x @ (self.base if self.is_folded else self.base + self.change)


class Net(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.recipe, self.dtype, self.step = recipe, getattr(torch, recipe.dtype), 0
        self.first, self.middle, self.last = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm = {"none": nn.Identity, "layer": nn.LayerNorm}.get(recipe.norm, nn.BatchNorm1d)(WIDTH)
        self.dropout = nn.Dropout(0.3 * recipe.dropout)
        self.adapter = Adapter() if recipe.adapter else nn.Identity()
        self.head = nn.Linear(WIDTH, CLASSES)
        if recipe.shared:
            self.last.weight = self.middle.weight
        fill(self, 1)
        self.extra = Lazy(WIDTH) if recipe.late == "lazy" else None
        self.to(self.dtype)
        self.first.requires_grad_(recipe.frozen in ("none", "later"))
        self.temperature = np.ones(1)

    def train(self, mode=True):
        super().train(mode)
        if self.recipe.norm == "batch kept by train()":
            self.norm.eval()
        return self

    def get_extra_state(self):
        return {"temperature": self.temperature}

    def set_extra_state(self, state):
        self.temperature = state["temperature"]

    def head_and_body(self):
        body = [parameter for name, parameter in self.named_parameters() if not name.startswith("head.")]
        return list(self.head.parameters()), body

    def before_step(self, step):
        self.step = step
        if step == CHANGE_AT:
            if self.recipe.frozen in ("at first", "later"):
                self.first.requires_grad_(self.recipe.frozen == "at first")
            if self.recipe.late == "before_step":
                self.grow()
            if self.recipe.late == "replaced":
                self.head = fill(nn.Linear(WIDTH, CLASSES, dtype=self.dtype), 3)

    def after_step(self, steps_done):
        if self.recipe.extra_state:
            self.temperature *= 1.1
        if steps_done == CHANGE_AT and self.recipe.late == "after_step":
            self.grow()

    def grow(self):
        with torch.random.fork_rng():
            self.extra = fill(nn.Linear(WIDTH, WIDTH, dtype=self.dtype), 2)

    def forward(self, x, y):
        """The mean loss of the labelled tokens, and their number."""
        recipe = self.recipe
        if recipe.late == "forward" and self.extra is None:
            self.grow()
        if recipe.frozen == "until forward thaws it" and self.step >= CHANGE_AT:
            self.first.requires_grad_(True)
        hidden = self.first(x.flatten(0, 1))
        hidden = hidden + self.extra(hidden).tanh() if self.extra is not None else hidden
        hidden = self.last(self.adapter(self.norm(hidden).tanh()).tanh()) if not recipe.shared else self.twice(hidden)
        logits = self.head(self.block(hidden)) / self.temperature.item()
        return functional.cross_entropy(logits, y.flatten(), ignore_index=IGNORED), (y != IGNORED).sum()

    def twice(self, hidden):
        return self.last(self.middle(self.adapter(self.norm(hidden).tanh())).tanh())

    def block(self, hidden):
        def layers(hidden):
            return self.dropout((hidden if self.recipe.shared else self.middle(hidden)).tanh())

        if self.recipe.checkpointing == "none" or not self.training:
            return layers(hidden)
        return checkpoint(layers, hidden, use_reentrant=self.recipe.checkpointing == "reentrant")
