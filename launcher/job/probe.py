"""The part of `launcher doctor` that needs torch."""

import torch
from torch.utils.data import Dataset, TensorDataset

from launcher.errors import UserError
from launcher.job.job import Job, Output


def describe_torch() -> list[tuple[str, str]]:
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "this torch is built without CUDA"
    gpus = ", ".join([f"{len(names)} GPUs here", *sorted(set(names))])
    return [("torch", torch.__version__), ("CUDA", f"{build}; {gpus}")]


class Probe(Job):
    """Each rank has one number, and the gradient must be their mean."""

    class Params(Job.Params):
        ranks: int

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def train_data(self) -> Dataset:
        return TensorDataset(torch.arange(1.0, self.params.ranks + 1))

    def forward(self, batch: list[torch.Tensor]) -> Output:
        return Output(losses={"probe": (self.weight * batch[0]).mean()})

    def after_step(self) -> None:
        expected = (self.params.ranks + 1) / 2
        if self.weight.grad is None or abs(self.weight.grad.item() - expected) > 1e-3 * expected:
            raise UserError(f"The all-reduce gave {self.weight.grad}, not {expected}. Tell the site's administrators.")
