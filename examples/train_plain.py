"""A plain loop that knows nothing of cofcallbacks. Try: cof run -- python examples/train_plain.py --load-ms 1"""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Points(Dataset):
    """Random points, in the class of their largest first coordinate. `load_ms` stands for decoding a file."""

    def __init__(self, count: int, load_ms: float) -> None:
        self.points, self.load_ms = torch.randn(count, 256), load_ms

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        if self.load_ms:
            time.sleep(self.load_ms / 1000)
        return self.points[index], self.points[index, :4].argmax()


@torch.no_grad()
def accuracy(model: nn.Module, loader: DataLoader) -> float:
    model.eval()
    right = sum(int((model(points).argmax(1) == classes).sum()) for points, classes in loader)
    model.train()
    return right / len(loader.dataset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--num-workers", type=int, default=0)
    parser.add_argument("--load-ms", type=float, default=0)
    parser.add_argument("--save", help="a file for the weights")
    options = parser.parse_args()

    torch.manual_seed(0)
    training = DataLoader(Points(1024, options.load_ms), options.batch_size, True, num_workers=options.num_workers)
    held_out = DataLoader(Points(256, 0), 128)
    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 4))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for epoch in range(1, options.epochs + 1):
        for points, classes in training:
            nn.functional.cross_entropy(model(points), classes).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch}: accuracy {accuracy(model, held_out):.2f}")
        if options.save:
            torch.save(model.state_dict(), options.save)


if __name__ == "__main__":
    main()
