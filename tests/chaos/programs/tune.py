"""A script for the Hugging Face Trainer. `plain` leaves launcher out."""

import sys

from transformers import Trainer, TrainerCallback, TrainingArguments
from witness import BATCH, EPOCHS, ON_GPUS, OUT, Network, Points, finish, observe, reach, seed_all


class Model(Network):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


class Counter(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        reach("update")
        finish(state.global_step)


if __name__ == "__main__":
    arguments = TrainingArguments(
        OUT / "trainer",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH // 2,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        eval_strategy="steps",
        eval_steps=15,
        save_strategy="no",
        logging_steps=10,
        use_cpu=not ON_GPUS,
        disable_tqdm=True,
        report_to="none",
    )
    seed_all(0)
    trainer = Trainer(
        Model(), arguments, train_dataset=Points(), eval_dataset=Points(12, noise=0), callbacks=[Counter()]
    )
    if "plain" not in sys.argv:
        from launcher.integrations.transformers import LauncherCallback

        trainer.add_callback(LauncherCallback(trainer))
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    observe(weights=trainer.model.state_dict(), moments=trainer.optimizer.state_dict()["state"], losses=losses)
