import lightning as L
from torch import nn
from torchmetrics import Accuracy, MaxMetric, MeanMetric


class Classifier(L.LightningModule):
    def __init__(self, width, optimizer, scheduler):
        super().__init__()
        self.save_hyperparameters(logger=False)
        layers = nn.Linear(2, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 3)
        self.net, self.criterion = nn.Sequential(*layers), nn.CrossEntropyLoss()
        self.train_loss, self.val_loss, self.best_acc = MeanMetric(), MeanMetric(), MaxMetric()
        self.val_acc, self.test_acc = Accuracy("multiclass", num_classes=3), Accuracy("multiclass", num_classes=3)

    def on_train_start(self):
        self.best_acc.reset()  # of the sanity check

    def training_step(self, batch):
        self.train_loss(loss := self.criterion(self.net(batch[0]), batch[1]))
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        logits = self.net(batch[0])
        self.val_loss(self.criterion(logits, batch[1]))
        self.val_acc(logits, batch[1])
        self.log_dict({"val/loss": self.val_loss, "val/acc": self.val_acc})

    def on_validation_epoch_end(self):
        self.best_acc(self.val_acc.compute())
        self.log("val/best_acc", self.best_acc.compute(), sync_dist=True)

    def test_step(self, batch):
        self.test_acc(self.net(batch[0]), batch[1])
        self.log("test/acc", self.test_acc)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(self.parameters())
        scheduler = {"scheduler": self.hparams.scheduler(optimizer), "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}
