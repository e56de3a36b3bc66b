"""Trains a small image classifier on made-up data, so it needs no download.

python train_lightning.py --batch_size=64 --width=32
"""

import argparse

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from cofcallbacks import CofMem, CofTimer

CLASSES = 10


def noisy_patterns(count: int, seed: int) -> TensorDataset:
    """Each class is one fixed pattern under noise."""
    patterns = torch.randn(CLASSES, 3, 24, 24, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    return TensorDataset(patterns[labels] + 4 * torch.randn(count, 3, 24, 24, generator=generator), labels)


class Classifier(L.LightningModule):
    def __init__(self, width: int = 16, lr: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Conv2d(3, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(2 * width * 12 * 12, CLASSES),
        )

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.log("val_accuracy", (self.net(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--max_steps", type=int, default=500)
    args = parser.parse_args()

    L.seed_everything(0)
    trainer = L.Trainer(max_steps=args.max_steps, log_every_n_steps=10, callbacks=[CofTimer(), CofMem()])
    trainer.fit(
        Classifier(args.width),
        DataLoader(noisy_patterns(6400, seed=1), args.batch_size, shuffle=True),
        DataLoader(noisy_patterns(640, seed=2), args.batch_size),
    )


if __name__ == "__main__":
    main()
