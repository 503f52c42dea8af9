"""The toy as a stream, and with a step of its own."""

from torch.utils.data import IterableDataset

from tests.support.toy import Toy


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
