"""The smallest job: a classifier for noisy seven-segment digits that it draws itself."""

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from launcher import Job, Output

# Each segment's rows and columns in an 11 x 7 picture, and the segments that each digit lights.
SEGMENTS = [(0, 1, 0, 7), (0, 6, 6, 7), (5, 11, 6, 7), (10, 11, 0, 7), (5, 11, 0, 1), (0, 6, 0, 1), (5, 6, 0, 7)]
LIT = ["012345", "12", "01346", "01236", "1256", "02356", "023456", "012", "0123456", "012356"]


class NoisyDigits(Dataset):
    def __init__(self, size: int, noise: float) -> None:
        self.size, self.noise = size, noise

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        image, label = torch.zeros(1, 16, 16), index % 10
        for top, bottom, left, right in (SEGMENTS[int(segment)] for segment in LIT[label]):
            image[0, top:bottom, left:right] = 1
        # Draw at random freely: the trainer seeds each sample, so a resumed run draws the same.
        image = image.roll(torch.randint(6, (2,)).tolist(), dims=(1, 2)) + self.noise * torch.randn(1, 16, 16)
        return {"image": image, "label": torch.tensor(label)}


class Digits(Job):
    class Params(Job.Params):
        width: int = 16
        noise: float = 0.3

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        width = params.width
        self.net = nn.Sequential(
            *(nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(width, 2 * width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(32 * width, 10)),
        )

    def train_data(self) -> Dataset:
        return NoisyDigits(6400, self.params.noise)

    def val_data(self) -> dict[str, Dataset]:
        return {"unseen": NoisyDigits(1000, self.params.noise)}

    def forward(self, batch: dict[str, Tensor]) -> Output:
        logits = self.net(batch["image"])
        accuracy = (logits.argmax(1) == batch["label"]).float().mean()
        loss = nn.functional.cross_entropy(logits, batch["label"])
        return Output(losses={"cross_entropy": loss}, metrics={"accuracy": accuracy})
