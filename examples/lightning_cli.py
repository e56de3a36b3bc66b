"""The classifier of train_lightning.py behind LightningCLI. It has no callback: cof-sweep attaches them.

cof-sweep grid_lightning_cli.yaml
"""

import lightning as L
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader
from train_lightning import Classifier, noisy_patterns


class Patterns(L.LightningDataModule):
    def __init__(self, batch_size: int = 64) -> None:
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(noisy_patterns(6400, seed=1), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(noisy_patterns(640, seed=2), self.batch_size)


if __name__ == "__main__":
    LightningCLI(Classifier, Patterns, seed_everything_default=0)
