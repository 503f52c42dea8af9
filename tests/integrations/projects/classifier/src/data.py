import lightning as L
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split


class Jittered(Dataset):
    def __init__(self, points):
        self.points = points

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point, label = self.points[index]
        return point + 0.05 * torch.randn(2), label


class Spirals(L.LightningDataModule):
    def __init__(self, batch_size, num_workers):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.train_set = None

    def setup(self, stage):
        if self.train_set is None:
            labels, radius = torch.arange(208) % 3, torch.linspace(0.1, 1, 208)
            angle = 4 * radius + 2.1 * labels
            points = TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], 1), labels)
            split = random_split(points, [144, 32, 32], torch.Generator().manual_seed(42))
            self.train_set, self.val_set, self.test_set = Jittered(split[0]), split[1], split[2]

    def train_dataloader(self):
        return DataLoader(self.train_set, self.hparams.batch_size, shuffle=True, num_workers=self.hparams.num_workers)

    def val_dataloader(self):
        return DataLoader(self.val_set, self.hparams.batch_size)

    def test_dataloader(self):
        return DataLoader(self.test_set, self.hparams.batch_size)
