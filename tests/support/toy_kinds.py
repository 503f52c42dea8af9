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


class StreamingToy(Toy):
    def train_data(self):
        return Stream(super().train_data())


class SteppingToy(Toy):
    def training_step(self, batch, step):
        output = self(batch)
        step.optimize("body", output.losses["fit"] + output.losses["small"], retain_graph=True)
        step.optimize("head", output.losses["fit"])
        return output


class FaultyToy(Toy):
    """Also has the points `load-N`, `backward-N`, `update-N` and `validation-N`, after N finished steps."""

    def collate(self, samples):
        if self.training:
            reach(f"load-{self.progress.step}")
        return super().collate(samples)

    def forward(self, batch):
        step = self.progress.step
        if not self.training:
            reach(f"validation-{step}")
        output = super().forward(batch)
        if self.training:
            output.predictions.register_hook(lambda gradient: reach(f"backward-{step}") and None)
        return output

    def after_step(self):
        reach(f"update-{self.progress.step - 1}")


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
