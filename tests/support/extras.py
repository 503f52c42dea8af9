"""Jobs and callbacks that each show one feature of the trainer."""

import signal
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import TensorDataset

from launcher import Callback, DynamicBatchSize, Job, Output


class StopAt(Callback):
    """Sends this process a real signal during each of the given steps."""

    def __init__(self, steps):
        self.steps = steps

    def on_step_start(self):
        if self.progress.step + 1 in self.steps:
            signal.raise_signal(signal.SIGTERM)


class Diary(Callback):
    def __init__(self):
        self.entries = []

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries = state["entries"]

    def on_epoch_start(self):
        self.entries.append(f"epoch {self.progress.epoch}")

    def on_step_end(self):
        self.log("diary/length", len(self.entries))

    def on_epoch_end(self):
        self.entries.append(f"epoch end at {self.progress.step}")

    def on_validation_end(self, results):
        self.entries.append(f"validated {len(results)} at {self.progress.step}")


class Line(Job):
    """One weight whose loss is weight x sample, so that every gradient is known."""

    class Params(Job.Params):
        samples: int = 12
        report: bool = True

    def __init__(self, params):
        super().__init__(params)
        self.weight = nn.Parameter(torch.zeros(()))

    def train_data(self):
        return TensorDataset(torch.arange(float(self.params.samples)))

    def val_data(self):
        return {"same": self.train_data()}

    def forward(self, batch):
        return Output({"line": (self.weight * batch[0]).mean()}, {"sample": batch[0].mean(), "draw": torch.rand(())})


class Rays(Line):
    """Each ray costs more points as the run goes on, and more on later samples, which differ between ranks."""

    def __init__(self, params):
        super().__init__(params)
        self.rays = DynamicBatchSize("points", target=6000, initial=10, maximum=500)

    def forward(self, batch):
        output = super().forward(batch)
        output.losses["line"] = output.losses["line"] * self.rays.size
        if self.params.report:
            output.counts = {"points": self.rays.size * (batch[0] + self.progress.step).sum()}
        return output


class Branches(Line):
    """Uses its second weight in odd steps only."""

    def __init__(self, params):
        super().__init__(params)
        self.odd = nn.Parameter(torch.ones(()))

    def forward(self, batch):
        output = super().forward(batch)
        if self.progress.step % 2:
            output.losses["odd"] = self.odd.square()
        return output


@dataclass(frozen=True)
class Nested:
    values: dict
    names: list


class Census(Line):
    """Records, through its evaluator, what each rank has been given."""

    def val_data(self):
        return {"many": TensorDataset(torch.arange(11.0)), "few": TensorDataset(torch.tensor([3.0, 5.0]))}

    def collate(self, samples):
        return Nested({"x": [torch.stack([sample[0] for sample in samples])]}, ["text"] * len(samples))

    def forward(self, batch):
        values = batch.values["x"][0]
        if self.training:
            print(
                "draw",
                self.progress.step,
                torch.nn.functional.dropout(torch.ones(64)).int().tolist(),
                values.int().tolist(),
                sep="|",
            )
        return Output({"line": (self.weight * values).mean()}, {"sample": values.mean()}, predictions=values)

    def evaluator(self, name):
        from torchmetrics import MaxMetric, Metric, MetricCollection

        class Count(Metric):
            def __init__(self):
                super().__init__()
                self.add_state("total", torch.zeros(()), "sum")
                self.add_state("all", [], "cat")
                self.others = MetricCollection({"largest": MaxMetric()})

            def update(self, batch, output):
                self.total += output.predictions.sum()
                self.all.append(output.predictions)
                self.others.update(output.predictions)

            def compute(self):
                values = torch.cat(self.all)
                return {
                    "total": self.total,
                    "count": {"all": len(values), "distinct": len(values.unique())},
                    **self.others.compute(),
                }

        return Count()


class ForbidSyncs(Callback):
    """Makes torch raise if the host waits for the GPU in the given steps."""

    def __init__(self, first, last):
        self.steps = range(first, last + 1)

    def on_step_start(self):
        torch.cuda.set_sync_debug_mode("error" if self.progress.step + 1 in self.steps else "default")
