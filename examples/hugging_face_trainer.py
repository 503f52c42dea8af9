"""The Hugging Face Trainer, with launcher's callback. A tiny GPT-2 learns to count.

launcher run --nodes 2 -- python examples/hugging_face_trainer.py --output-dir {run}/trainer
python examples/hugging_face_trainer.py
"""

import argparse
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, default_data_collator, set_seed

from launcher.integrations.transformers import LauncherCallback

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--output-dir", default="trainer_output")
parser.add_argument("--pause", type=float, default=0.0, help="seconds per step, to leave time for an interruption")
args = parser.parse_args()


def collate(samples):
    time.sleep(args.pause)
    return default_data_collator(samples)


set_seed(0)
texts = (torch.randint(64, (512, 1)) + torch.arange(16)) % 64
config = GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
trainer = Trainer(
    GPT2LMHeadModel(config),
    TrainingArguments(
        args.output_dir,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=16,
        learning_rate=0.01,
        logging_steps=10,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    ),
    data_collator=collate,
    train_dataset=[{"input_ids": text, "labels": text} for text in texts],
)
trainer.add_callback(LauncherCallback(trainer))
trainer.train()
trainer.save_model()
