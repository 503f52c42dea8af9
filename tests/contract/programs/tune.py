"""A script for the Hugging Face Trainer. `plain` leaves launcher out."""

import sys

import torch
from common import BATCH, EPOCHS, RATE, STEPS_PER_EPOCH, Network, handicap, observe, on_gpus, out, points, ranks, reach
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(Network):
    def forward(self, x, labels):
        loss, step = (super().forward(x) - labels).square().mean(), trainer.state.global_step
        if self.training:
            reach("forward", step + 1)
        return {"loss": loss if self.training else loss + handicap(step)}


class Observer(TrainerCallback):
    def on_evaluate(self, args, state, control, model, **_):
        observe(f"step-{state.global_step}", weights=model.state_dict())


if __name__ == "__main__":
    arguments = TrainingArguments(
        out() / "trainer",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        learning_rate=RATE,
        eval_strategy="epoch",
        save_strategy="no",
        logging_steps=1,
        use_cpu=not on_gpus(),
        disable_tqdm=True,
        report_to="none",
    )
    torch.manual_seed(0)
    data = {"train_dataset": points(STEPS_PER_EPOCH * BATCH * ranks()), "eval_dataset": points(12, seed=1)}
    trainer = Trainer(Model(), arguments, callbacks=[Observer()], **data)
    if "plain" not in sys.argv:
        from launcher.integrations.transformers import LauncherCallback

        trainer.add_callback(LauncherCallback(trainer))
    trainer.train()
    observe("final", weights=trainer.model.state_dict(), moments=trainer.optimizer.state_dict()["state"])
