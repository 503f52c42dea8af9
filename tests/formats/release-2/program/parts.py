"""What a user may write since the second release."""

import json

import torch
from torch import nn

import launcher
from jobs.occupancy_flow import Model


class Pair(launcher.Job):
    class Params(launcher.Job.Params):
        weight: float = 2.0

    changeable_params = ("weight",)

    def __init__(self, params):
        super().__init__(params)
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 1)
        self.register_buffer("filled", torch.zeros(()))

    def blocks(self):
        return [self.first, self.second]

    def init_weights(self, module):
        module.reset_parameters()
        self.filled += 1

    def train_data(self):
        return torch.utils.data.TensorDataset(torch.linspace(-1, 1, 20).view(10, 2))

    def val_data(self):
        return {"points": self.train_data()}

    def order_by(self, dataset):
        return [1 + index for index in range(len(dataset))]

    def parameter_groups(self):
        return {"first": self.first.parameters(), "second": self.second.parameters()}

    def forward(self, batch):
        loss = self.params.weight * self.second(self.first(batch[0])).square().mean()
        return launcher.Output({"fit": loss}, weight=len(batch[0]))

    def training_step(self, batch, step: launcher.Step):
        step.optimize("first", self(batch).losses["fit"], weight=None, retain_graph=False)
        step.optimize("second", (output := self(batch)).losses["fit"])
        return output


class Diary(launcher.Logger):
    def __init__(self, title):
        self.title, self.steps = title, []

    def start(self, run):
        assert run.id and run.name and run.settings["train.batch_size"] == 4 and run.step >= 0 and run.folder
        self.path = run.path / f"{self.title}.json"
        return -1

    def scalars(self, step, values):
        self.steps.append(step)

    def picture(self, step, name, pixels):
        pass

    def flush(self):
        pass

    def close(self, state):
        self.path.write_text(json.dumps([state, max(self.steps)]))


class Mine(Model):
    class Params(Model.Params):
        width: int = 2

    grid_multiple = 2

    def __init__(self, params, task):
        super().__init__(params, task)
        self.layer = nn.Conv2d(3, 4 * task.num_waypoints, 1)

    def forward(self, history, road_map):
        assert history.shape[2] == self.task.history_steps and road_map.shape[2:] == self.task.grid_shape
        x = self.layer(road_map).unflatten(1, (-1, 4)).movedim(2, -1)
        return x[..., :2], x[..., 2:], x

    def auxiliary_loss(self, extra, truth):
        assert {"observed", "occluded", "flow", "flow_origin"} <= {*truth}
        return extra.square().mean((2, 3, 4))
