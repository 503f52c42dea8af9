"""Jobs whose modules use the names `blocks` and `init_weights`: for themselves, or as launcher's hooks."""

import torch
from torch import nn

from launcher import Job, Output


class Base(Job):
    """With one step of plain SGD, the weights show both how they started and that they were trained."""

    def __init__(self, params):
        super().__init__(params)
        self.head = nn.Linear(1, 1, bias=False)
        nn.init.constant_(self.head.weight, 2)

    def train_data(self):
        return torch.ones(4, 1)

    def body(self, x):
        return x

    def forward(self, batch):
        return Output({"fit": self.head(self.body(batch)).mean()})


class OwnBlocks(Base):
    def __init__(self, params):
        super().__init__(params)
        self.blocks = nn.ModuleList([nn.Linear(1, 1, bias=False)])
        nn.init.constant_(self.blocks[0].weight, 3)

    def body(self, x):
        return self.blocks[0](x)


class OwnSequence(OwnBlocks):
    def __init__(self, params):
        super().__init__(params)
        self.blocks = nn.Sequential(*self.blocks)


class OwnNumberOfBlocks(Base):
    blocks = 12


class OwnInit(Base):
    def __init__(self, params):
        super().__init__(params)
        self.init_weights()

    def init_weights(self):
        nn.init.constant_(self.head.weight, 5)


class OwnInitWithAnArgument(Base):
    def __init__(self, params):
        super().__init__(params)
        self.init_weights(5)

    def init_weights(self, value=1):
        nn.init.constant_(self.head.weight, value)


class AppliesItsOwnInit(Base):
    """As many transformers do: the hook's very signature, and then a correction of its own."""

    def __init__(self, params):
        super().__init__(params)
        self.apply(self.init_weights)
        self.head.weight.data += 1

    def init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.constant_(module.weight, 4)


class Counted(nn.Linear):
    passes = 0

    def forward(self, x):
        Counted.passes += 1
        return super().forward(x)


class Hooks(Base):
    def __init__(self, params):
        super().__init__(params)
        self.inner = Counted(1, 1, bias=False)
        assert self.inner.weight.is_meta

    def blocks(self):
        return [self.inner]

    def init_weights(self, module):
        nn.init.constant_(module.weight, 3 if module is self.inner else 2)

    def body(self, x):
        return self.inner(x)

    def after_step(self):
        assert Counted.passes == 2, "activation checkpointing has not computed the block again"
