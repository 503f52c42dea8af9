import os

import hydra
import lightning as L
import torch
from hydra.utils import instantiate


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(cfg):
    L.seed_everything(cfg.seed, workers=True)
    data, model, trainer = instantiate(cfg.data), instantiate(cfg.model), instantiate(cfg.trainer, _convert_="all")
    trainer.fit(model, datamodule=data)
    result = {"epochs": trainer.current_epoch, "last": {k: v.clone() for k, v in model.state_dict().items()}}
    result["metrics"] = dict(trainer.callback_metrics)
    best = trainer.checkpoint_callback.best_model_path
    result["test"] = trainer.test(model, datamodule=data, ckpt_path=best, weights_only=False)
    if trainer.is_global_zero:
        torch.save(result | {"best": model.state_dict(), "best_file": os.path.basename(best)}, "result.pt")


if __name__ == "__main__":
    main()
