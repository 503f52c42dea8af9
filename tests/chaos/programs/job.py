"""A Job, also over a stream and with a step of its own."""

import torch
from witness import Network, Points, finish, observe, reach

from launcher import Callback, Job, Output


class Regression(Job):
    def __init__(self, params):
        super().__init__(params)
        self.network = Network()

    def train_data(self):
        return Points()

    def val_data(self):
        return {"points": Points(11, noise=0)}

    def forward(self, batch):
        return Output({"fit": (self.network(batch["x"]) - batch["labels"]).square().mean()})

    def after_step(self):
        reach("update")


class Stream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.points = Points()

    def __iter__(self):
        return (self.points[index] for index in range(len(self.points)))


class Streaming(Regression):
    def train_data(self):
        return Stream()


class Stepping(Regression):
    def training_step(self, batch, step):
        output = self(batch)
        step.optimize("default", output.losses["fit"])
        return output


class Diary(Callback):
    """Has state that all ranks share, that follows a rank's own data, and that only rank 0 keeps. It steers the job."""

    def __init__(self):
        self.starts, self.level, self.ends = 0, 0.0, 0

    def on_step_start(self):
        self.starts += 1
        self.job.network.middle[1].p = 0.1 + self.starts % 3 / 10 + abs(self.level) % 0.1

    def on_step_end(self):
        self.level += self.job.network.middle[0].running_mean.mean().item()
        self.ends += self.is_first_rank
        finish(self.progress.step)

    def on_train_end(self):
        whole = {
            key: each.full_tensor() if hasattr(each, "full_tensor") else each
            for key, each in self.job.state_dict().items()
        }
        observe(weights=whole, diary=[self.starts, self.level, self.ends])
