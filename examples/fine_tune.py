"""Fine-tunes a Hugging Face language model on a text file, with LoRA.

launcher submit examples/fine_tune.yaml --local --run-dir runs/tuned params.text=README.md
launcher export tuned --pretrained --out tuned    # for peft's AutoPeftModelForCausalLM.from_pretrained("tuned")
"""

from pathlib import Path

from peft import LoraConfig, get_peft_model
from torch.utils.data import TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher import Job, Output


class FineTune(Job):
    class Params(Job.Params):
        text: Path
        model: str = "distilbert/distilgpt2"
        context: int = 64

    def __init__(self, params):
        super().__init__(params)
        lora = LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True)
        self.lm = get_peft_model(AutoModelForCausalLM.from_pretrained(params.model), lora).train()

    def train_data(self):
        tokenizer, context = AutoTokenizer.from_pretrained(self.params.model), self.params.context
        tokens = tokenizer(self.params.text.read_text("utf-8-sig"), return_tensors="pt", verbose=False).input_ids[0]
        return TensorDataset(tokens.unfold(0, context, context))

    def forward(self, batch):
        [tokens] = batch
        return Output({"next_token": self.lm(tokens, labels=tokens).loss}, counts={"tokens": tokens.numel()})
