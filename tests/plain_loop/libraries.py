"""Tiny models of the libraries that people fine-tune, written as their documentation has it."""

import torch
from torch.nn import functional
from torch.utils.data import TensorDataset

from launcher import Job, Output
from tests.support.vision import import_timm

SAMPLES = 12


def language_model(checkpointing=False):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    if checkpointing:
        model.gradient_checkpointing_enable()
    return model


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))


def vision_model():
    torch.manual_seed(0)
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 2}
    model = import_timm().create_model("vit_tiny_patch16_224", num_classes=3, **sizes)
    model.set_grad_checkpointing()
    return model


def texts():
    """Only the answers are labelled, and a third of the texts have none."""
    tokens = torch.randint(20, (SAMPLES, 8), generator=torch.Generator().manual_seed(1))
    return TensorDataset(tokens, tokens.masked_fill(torch.arange(8) < torch.arange(SAMPLES)[:, None], -100))


def pictures():
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(torch.randn(SAMPLES, 3, 8, 8, generator=generator), torch.arange(SAMPLES) % 3)


class FineTune(Job):
    class Params(Job.Params):
        lora: bool = False

    def __init__(self, params):
        super().__init__(params)
        self.lm = with_lora(language_model()) if params.lora else language_model(checkpointing=True)

    def train_data(self):
        return texts()

    def val_data(self):
        return {"all": texts()}

    def forward(self, batch):
        tokens, labels = batch
        return Output({"next": self.lm(tokens, labels=labels).loss}, weight=(labels[:, 1:] != -100).sum())


class Classify(Job):
    def __init__(self, params):
        super().__init__(params)
        self.net = vision_model()

    def train_data(self):
        return pictures()

    def val_data(self):
        return {"all": pictures()}

    def forward(self, batch):
        logits = self.net(batch[0])
        return Output({"class": functional.cross_entropy(logits, batch[1])}, predictions=logits)

    def evaluator(self, name):
        from torchmetrics import MetricCollection
        from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score, MulticlassRecall

        class Scores(MetricCollection):
            def update(self, batch, output):
                super().update(output.predictions, batch[1])

        return Scores({"auroc": MulticlassAUROC(3), "f1": MulticlassF1Score(3), "recall": MulticlassRecall(3, 1, None)})
