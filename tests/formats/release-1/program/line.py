"""Every member of Job, Output and Callback."""

import numpy as np
import torch
from torchmetrics import Metric

from launcher import Callback, DynamicBatchSize, Job, Output, Progress


class Seen(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("samples", torch.zeros(()), dist_reduce_fx="sum")

    def update(self, batch, output):
        self.samples += len(output.predictions)

    def compute(self):
        return {"seen": self.samples}


class Line(Job):
    class Params(Job.Params):
        samples: int = 4

    def __init__(self, params):
        super().__init__(params)
        self.line = torch.nn.Linear(1, 1)
        self.work = DynamicBatchSize("points", target=8, initial=1, minimum=1, maximum=4)
        self.register_buffer("hooks", torch.zeros(2))

    @classmethod
    def check_data(cls, params):
        return params.samples

    def train_data(self):
        return torch.utils.data.TensorDataset(torch.linspace(0, 1, self.params.samples)[:, None])

    def val_data(self):
        return {"points": self.train_data()}

    def collate(self, samples):
        return {"x": torch.stack([x for (x,) in samples])}

    def parameter_groups(self):
        return {"weight": [self.line.weight], "bias": [self.line.bias]}

    def forward(self, batch):
        y = self.line(batch["x"])
        return Output(
            losses={"fit": (y - batch["x"]).square().mean()},
            metrics={"size": y.abs().mean()},
            predictions=y,
            counts={"points": len(y) * self.work.size},
        )

    def evaluator(self, name):
        return Seen()

    def preview(self, batch, output):
        return {"black": np.zeros((2, 2, 3), np.uint8)}

    def before_step(self):
        self.hooks[0] += 1

    def after_step(self):
        self.hooks[1] += 1


class Witness(Callback):
    def __init__(self, last_step):
        self.last_step, self.seen = last_step, set()

    def on_train_start(self):
        assert isinstance(self.job, Job) and isinstance(self.progress, Progress) and self.is_first_rank
        self.seen.add("train_start")

    def on_epoch_start(self):
        self.seen.add("epoch_start")

    def on_step_start(self):
        self.seen.add("step_start")

    def on_step_end(self):
        self.seen.add("step_end")
        self.log("witness/step", self.progress.step)
        if self.progress.step == self.last_step:
            self.finish()

    def on_epoch_end(self):
        self.seen.add("epoch_end")

    def on_validation_start(self):
        self.seen.add("validation_start")

    def on_validation_end(self, results):
        self.seen.add("validation_end")

    def on_train_end(self):
        print("hooks seen:", len(self.seen))

    def state_dict(self):
        return {"seen": sorted(self.seen)}

    def load_state_dict(self, state):
        self.seen = set(state["seen"])
