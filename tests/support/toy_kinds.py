"""The toy as a stream, with a step of its own, and with more points at which a test can step in."""

import torch
from torch.utils.data import IterableDataset

from launcher import Callback
from tests.support.toy import Toy, reach


class Stream(IterableDataset):
    def __init__(self, points):
        self.points = points

    def __iter__(self):
        return (self.points[index] for index in range(len(self.points)))


class FaultyToy(Toy):
    """Also has the points `load`, `forward`, `backward`, `update` and `validate`, with or without `-N`."""

    def collate(self, samples):
        if self.training:
            reach_at("load", self.progress.step)
        return super().collate(samples)

    def forward(self, batch):
        step = self.progress.step
        reach_at("forward" if self.training else "validate", step)
        output = super().forward(batch)
        if self.training:
            output.predictions.register_hook(lambda gradient: reach_at("backward", step))
        return output

    def after_step(self):
        reach_at("update", self.progress.step - 1)


def reach_at(place, step):
    reach(place)
    reach(f"{place}-{step}")


class StreamingToy(FaultyToy):
    def train_data(self):
        return Stream(super().train_data())


class SteppingToy(FaultyToy):
    def training_step(self, batch, step):
        output = self(batch)
        step.optimize("body", output.losses["fit"] + output.losses["small"], retain_graph=True)
        step.optimize("head", output.losses["fit"])
        return output


class Diary(Callback):
    """Has state that all ranks share, that follows a rank's own data, and that only rank 0 keeps. It steers the job."""

    def __init__(self):
        self.starts, self.level, self.ends = 0, torch.zeros(()), []

    def on_step_start(self):
        self.starts += 1
        self.job.body[2].p = 0.1 + self.starts % 3 / 10 + self.level.sigmoid().item() / 10

    def on_step_end(self):
        self.level += self.job.body[1].running_mean.mean()
        if self.is_first_rank:
            self.ends.append(self.progress.step)
            self.log("ends", len(self.ends))

    def state_dict(self):
        return {"starts": self.starts, "level": self.level, "ends": self.ends}

    def load_state_dict(self, state):
        vars(self).update(state)
