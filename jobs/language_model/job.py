"""The job, and the perplexity of the model beside that of a bigram model."""

import glob
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import Metric

from jobs.language_model.model import Transformer, initialise
from jobs.language_model.text import IGNORED, VOCABULARY, PackedText, demo_texts
from launcher import Job, Output, UserError

_BIGRAM_TOKENS = 2**20  # more would hardly change a table of this size


class LanguageModel(Job):
    class Params(Job.Params):
        train: Path | None = None
        val: Path | None = None
        context: PositiveInt = 64  # tokens in a window
        width: PositiveInt = 96
        depth: PositiveInt = 3
        heads: PositiveInt = 4

        @model_validator(mode="after")
        def _fit_together(self) -> Self:
            if self.width % (2 * self.heads):
                raise ValueError(f"width must be a multiple of twice the heads, {2 * self.heads}.")
            return self

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.net = Transformer(VOCABULARY, params.context, params.width, params.depth, params.heads)

    def init_weights(self, module: nn.Module) -> None:
        initialise(module)

    def train_data(self) -> PackedText:
        texts = _files(self.params.train, "train") if self.params.train else demo_texts()[0]
        return PackedText(texts, self.params.context, shuffle=True)

    def val_data(self) -> dict[str, PackedText]:
        if self.params.train and not self.params.val:
            return {}
        texts = _files(self.params.val, "val") if self.params.val else demo_texts()[1]
        return {"unseen": PackedText(texts, self.params.context, shuffle=False)}

    def forward(self, batch: list[Tensor]) -> Output:
        tokens, targets = batch
        loss = functional.cross_entropy(self.net(tokens).flatten(0, 1), targets.flatten(), ignore_index=IGNORED)
        count = (targets != IGNORED).sum()
        return Output({"next_token": loss}, counts={"tokens": count}, weight=count)

    def evaluator(self, name: str) -> Metric:
        return Perplexity(self.bigram_losses)

    @cached_property
    def bigram_losses(self) -> Tensor:
        """The loss of each token after each other one, from their smoothed counts in the training text."""
        counts = torch.full((VOCABULARY * VOCABULARY,), 0.01)
        for tokens, targets in islice(self.train_data(), _BIGRAM_TOKENS // self.params.context):
            pairs = (tokens * VOCABULARY + targets)[targets != IGNORED]
            counts.index_add_(0, pairs, torch.ones(len(pairs)))
        return -functional.normalize(counts.view(VOCABULARY, VOCABULARY), p=1).log()


class Perplexity(Metric):
    sums: Tensor  # of tokens, the model's losses and the bigram model's
    bigram_losses: Tensor

    def __init__(self, bigram_losses: Tensor) -> None:
        super().__init__()
        self.register_buffer("bigram_losses", bigram_losses)
        self.add_state("sums", torch.zeros(3, dtype=torch.float64), "sum")

    def update(self, batch: list[Tensor], output: Output) -> None:
        tokens, targets = (each[batch[1] != IGNORED] for each in batch)
        count = tokens.new_tensor(len(tokens))
        self.sums += torch.stack(
            (count, count * output.losses["next_token"], self.bigram_losses[tokens, targets].sum())
        )

    def compute(self) -> dict[str, Tensor]:
        model, bigram = (self.sums[1:] / self.sums[0]).exp()
        return {"perplexity": model, "bigram_perplexity": bigram}


def _files(path: Path, key: str) -> list[Path]:
    """A file, all files below a folder, or those that match a pattern. glob leaves out hidden ones, as in .git."""
    pattern = glob.escape(str(path)) if path.exists() else str(path)
    found = glob.glob(f"{pattern}/**" if path.is_dir() else pattern, recursive=True)
    files = sorted(filter(Path.is_file, map(Path, found)))
    if not files:
        raise UserError(f"params.{key}: there is no text file at {path}. Correct the path.")
    for file in files:
        with file.open("rb") as opened:
            if b"\0" in opened.read(1024):  # UTF-16 or an archive would train without a word
                raise UserError(f"params.{key}: {file} is not plain text. Unpack it, save it as UTF-8, or move it.")
    return files
