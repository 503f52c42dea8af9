"""transformers, peft, timm and torchmetrics, through launcher and in a plain loop."""

import json

import pytest
import torch
from torch.nn import functional
from torchmetrics.functional.classification import multiclass_auroc, multiclass_recall

import launcher
from launcher.job.weights.export import export_pretrained, export_weights
from launcher.job.weights.init_from import initialise
from tests.plain_loop import libraries
from tests.plain_loop.libraries import SAMPLES, Classify, FineTune
from tests.support.training import column, train

pytestmark = pytest.mark.slow

STEPS = 4
SETTINGS = {  # a step has all samples, so that their order cannot matter
    "train": {"batch_size": SAMPLES, "micro_batch_size": 1, "steps": STEPS},
    "optimizers.default": {"lr": 0.1, "momentum": 0.9},
}


def train_plainly(model, loss_of):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(model.train())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("lora", "ranks"), [(False, 2), (True, 1)])
def test_a_language_model_trains_as_in_a_plain_loop_and_is_read_by_from_pretrained(run, tmp_path, lora, ranks):
    from peft import PeftModel
    from transformers import GPT2LMHeadModel

    train(run, FineTune, SETTINGS | {"params.lora": lora}, ranks, stops=[] if ranks > 1 else [2])
    tokens, labels = libraries.texts().tensors
    plain = libraries.with_lora(libraries.language_model()) if lora else libraries.language_model()
    losses = train_plainly(plain, lambda model: model(tokens, labels=labels).loss)
    assert column(run, "train/loss") == pytest.approx(losses, rel=1e-5) and losses[-1] < losses[0]
    torch.testing.assert_close(launcher.load_job(run).lm.state_dict(), plain.state_dict())

    export_pretrained(run, tmp_path / "folder", None)
    if lora:
        read = PeftModel.from_pretrained(libraries.language_model(), tmp_path / "folder")
    else:
        export_weights(run, tmp_path / "folder" / "model.safetensors", "lm")
        read = GPT2LMHeadModel.from_pretrained(tmp_path / "folder")
    assert read(tokens, labels=labels).loss.item() == pytest.approx(column(run, "val/all/loss")[-1], rel=1e-5)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("shard", ["1GB", "2KB"])
def test_a_job_starts_from_a_hugging_face_folder(tmp_path, lora, shard):
    source = libraries.language_model()
    torch.nn.init.normal_(source.lm_head.weight), torch.nn.init.normal_(source.transformer.h[0].attn.c_attn.weight)
    source.save_pretrained(tmp_path, max_shard_size=shard)
    job = FineTune(FineTune.Params(lora=lora)).eval()
    line = initialise(job, tmp_path)
    tokens = libraries.texts().tensors[0]
    torch.testing.assert_close(job.lm(tokens).logits, source.eval()(tokens).logits)
    assert "Unexpected keys: none" in line and ("lora_A" if lora else "Missing keys: none") in line


def test_a_timm_model_trains_as_in_a_plain_loop_and_torchmetrics_count_every_sample(run):
    train(run, Classify, SETTINGS | {"train.micro_batch_size": 5}, ranks=2)
    images, classes = libraries.pictures().tensors
    plain = libraries.vision_model()
    train_plainly(plain, lambda model: functional.cross_entropy(model(images), classes))
    torch.testing.assert_close(launcher.load_job(run).net.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)
    logits, results = plain.eval()(images).detach(), json.loads((run / "results.json").read_text())
    assert results["val/all/auroc"] == pytest.approx(multiclass_auroc(logits, classes, 3).item())
    recalls = [results[f"val/all/recall/{index}"] for index in range(3)]
    assert recalls == pytest.approx(multiclass_recall(logits, classes, 3, average=None).tolist())
