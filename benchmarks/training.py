"""Training throughput of one net on 32 px images: our full stack, the stock stack, and no regulariser.

The stock stack is Lightning with timm's transforms and Mixup and `EMAWeightAveraging`. Tuned, it also has bf16,
channels-last and fused AdamW. Start-up is left out: the clock runs from the second epoch.
"""

import logging
import statistics
import time
import warnings

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from PIL import Image
from timm.data import Mixup, rand_augment_transform
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import transforms

import lightning_reg as reg
from benchmarks.timing import markdown_table
from lightning_reg import augment
from lightning_reg.models.small_net import SmallNet
from lightning_reg.optim.hardware import has_native_bf16

COUNT, BATCH_SIZE = 2560, 128
PIXELS = np.random.default_rng(0).integers(0, 256, (COUNT, 32, 32, 3), np.uint8)
LABELS = torch.arange(COUNT) % 10


class Pictures(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return COUNT

    def __getitem__(self, row):
        return self.transform(Image.fromarray(PIXELS[row])), LABELS[row]


class Stock(L.LightningModule):
    def __init__(self, tuned, mix):
        super().__init__()
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        self.net, self.tuned, self.mix = SmallNet(10).to(memory_format=self.layout), tuned, mix

    def training_step(self, batch):
        x, y = self.mix(*batch) if self.mix else batch
        return F.cross_entropy(self.net(x.contiguous(memory_format=self.layout)), y)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), weight_decay=0.3, fused=self.tuned or None)


class Clock(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.start = time.perf_counter()

    def on_train_end(self, trainer, module):
        self.rate = COUNT * (trainer.current_epoch - 1) / (time.perf_counter() - self.start)


def throughput(module, data, callbacks=(), tuned=False):
    clock, quiet = Clock(), {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    precision = "bf16-mixed" if tuned and has_native_bf16(torch.device("cpu")) else "32-true"
    options = {"max_epochs": 3, "limit_val_batches": 0, "enable_model_summary": False, "precision": precision}
    L.Trainer(accelerator="cpu", callbacks=[clock, *callbacks], **quiet, **options).fit(module, data)
    return clock.rate


def stock(tuned):
    steps = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), rand_augment_transform("rand-m9-n2", {})]
    pictures = Pictures(transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]))
    module = Stock(tuned, Mixup(0.2, 1.0, num_classes=10))
    return throughput(module, DataLoader(pictures, BATCH_SIZE, shuffle=True), [EMAWeightAveraging()], tuned)


def ceiling():
    batches = [[torch.randn(BATCH_SIZE, 32, 32, 3).permute(0, 3, 1, 2), y] for y in LABELS.split(BATCH_SIZE)]
    return throughput(Stock(True, None), DataLoader(batches, None), tuned=True)


def ours():
    steps = [augment.RandomCrop(32, padding=4), augment.RandomHorizontalFlip(), augment.RandAugment()]
    pictures = TensorDataset(torch.from_numpy(PIXELS).permute(0, 3, 1, 2), LABELS)
    data = reg.ImageDataModule(pictures, transform=steps, val_path=pictures, test_fraction=0, batch_size=BATCH_SIZE)
    return throughput(
        reg.LitClassifier("small_net", 10, weight_decay=0.3), data, [reg.Mix(10), reg.EMA(), reg.ExactResume()]
    )


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    stacks = {
        "Ours": ours,
        "Stock": lambda: stock(False),
        "Stock, tuned": lambda: stock(True),
        "No regulariser": ceiling,
    }
    turns = [{name: run() for name, run in stacks.items()} for _ in range(3)]
    rows = []
    for name in stacks:
        ratios = [turn["Ours"] / turn[name] for turn in turns]
        spread = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([name, f"{statistics.median(turn[name] for turn in turns):,.0f}", spread])
    print(markdown_table(["Stack", "Images/s", "Ours against it"], rows))
