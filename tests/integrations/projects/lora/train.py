import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    DataCollatorForLanguageModeling,
    HfArgumentParser,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    set_seed,
)

from launcher.integrations.transformers import LauncherCallback


def load_tokenizer():
    words = ["<pad>", "+", "=", *map(str, range(20))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")


def main():
    [args] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
    set_seed(args.seed)
    tokenizer = load_tokenizer()
    sums = [f"{a} + {b} {'+ 0 ' * (a % 3)}= {a + b}" for a in range(10) for b in range(10)]
    data = Dataset.from_dict({"text": sums}).map(lambda rows: tokenizer(rows["text"]), batched=True)
    data = data.remove_columns("text").train_test_split(test_size=16, seed=args.seed)

    size = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), use_cache=False, **size))
    lora = LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, modules_to_save=["lm_head"])
    model = get_peft_model(model, lora)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.requires_grad = True

    trainer = Trainer(
        model,
        args,
        DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=data["train"],
        eval_dataset=data["test"],
        processing_class=tokenizer,
    )
    trainer.add_callback(LauncherCallback(trainer))
    output = trainer.train()
    trainer.save_model()
    result = {"loss": output.training_loss, "best": trainer.state.best_metric, "eval": trainer.evaluate()["eval_loss"]}
    torch.save(result | {"merged": model.merge_and_unload().state_dict()}, "result.pt")


if __name__ == "__main__":
    main()
