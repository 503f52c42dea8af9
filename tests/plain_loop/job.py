"""The parts as a Job. It notes what each forward pass was given, so that the plain loop can be given the same."""

import json
import os

import torch

from launcher import Job, Output
from tests.plain_loop.parts import Net, Recipe, sentences, trains_body

SAMPLES, VAL_SAMPLES = 23, 7


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in torch.randperm(len(self.dataset)).tolist())


class FromParts(Job):
    class Params(Job.Params):
        recipe: dict
        notes: str
        streams: bool

    def __init__(self, params):
        super().__init__(params)
        self.net = Net(Recipe(**params.recipe))
        if self.net.recipe.norm == "batch in eval mode":
            self.net.norm.eval()

    def train_data(self):
        return self.offered(sentences(self.net.recipe, SAMPLES))

    def val_data(self):
        return {"all": self.offered(sentences(self.net.recipe, VAL_SAMPLES))}

    def offered(self, dataset):
        return Stream(dataset) if self.params.streams else dataset

    def blocks(self):
        return [self.net.first, self.net.last, self.net.head]

    def before_step(self):
        self.net.before_step(self.progress.step)
        self.passes = []

    def after_step(self):
        self.net.after_step(self.progress.step)
        if passes := getattr(self, "passes", None):
            with open(f"{self.params.notes}/{self.progress.step}-{os.environ.get('RANK', 0)}", "w") as file:
                json.dump(passes, file)

    def forward(self, batch):
        indices, x, y = batch
        if self.training and torch.is_grad_enabled() and hasattr(self, "passes"):
            self.passes.append((torch.initial_seed(), indices.tolist()))
        loss, tokens = self.net(x, y)
        return Output({"next": loss}, weight=None if self.net.recipe.labels == "all" else tokens)


class WithOwnStep(FromParts):
    def parameter_groups(self):
        return dict(zip(("head", "default"), self.net.head_and_body(), strict=True))

    def training_step(self, batch, step):
        output = self(batch)
        step.optimize("head", output.losses["next"], output.weight)
        if trains_body(self.progress.step):
            step.optimize("default", self.net(*batch[1:])[0], output.weight)
        return output
