"""One net and one set of regularisers, as the stock stack trains them and as we do.

Both have crop, flip, RandAugment(2, 9), MixUp or CutMix, smoothing, decay and EMA. The stock stack is Lightning with
timm's transforms and Mixup and `EMAWeightAveraging`. Tuned, it also has bf16, channels-last and fused AdamW, and on a
GPU workers and pinned memory.
"""

from dataclasses import dataclass
from functools import partial

import joblib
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
from benchmarks.harness import silent_trainer
from lightning_reg import augment
from lightning_reg.functional.schedules import warmup_cosine
from lightning_reg.models.small_net import SmallNet
from lightning_reg.optim.hardware import has_native_bf16

BATCH_SIZE, CLASSES, RATE, DECAY = 128, 10, 8e-3, 0.3


@dataclass
class Pictures(Dataset):
    pixels: np.ndarray  # N×32×32×3
    labels: torch.Tensor
    steps: tuple = ()

    def __post_init__(self):
        self.transform = transforms.Compose([*self.steps, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return self.transform(Image.fromarray(self.pixels[row])), self.labels[row]

    def as_tensors(self):
        return TensorDataset(torch.from_numpy(self.pixels).permute(0, 3, 1, 2), self.labels)


class Stock(L.LightningModule):
    def __init__(self, tuned, mix):
        super().__init__()
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        self.net, self.tuned, self.mix = SmallNet(CLASSES).to(memory_format=self.layout), tuned, mix

    def forward(self, x):
        return self.net(x.contiguous(memory_format=self.layout))

    def training_step(self, batch):
        x, y = self.mix(*batch) if self.mix else batch
        return F.cross_entropy(self(x), y)

    def validation_step(self, batch):
        self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(reg.decay_groups(self, DECAY), RATE, fused=self.tuned or None)
        share = partial(warmup_cosine, total_steps=self.trainer.estimated_stepping_batches, warmup=0.05)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, share), "interval": "step"}]


def _tuned_precision(device):
    return "bf16-mixed" if has_native_bf16(torch.device(device)) else "32-true"


def fit_stock(train, val, device, callbacks, *, tuned, **options):
    steps = (transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), rand_augment_transform("rand-m9-n2", {}))
    workers = {"num_workers": min(16, joblib.cpu_count()), "persistent_workers": True, "pin_memory": True}
    load = partial(DataLoader, batch_size=BATCH_SIZE, **workers if tuned and device != "cpu" else {})
    # With no warm-up, its default of 0.999 would still hold the untrained weights at the end of a short run.
    average = EMAWeightAveraging(decay=0.98)
    precision = _tuned_precision(device) if tuned else "32-true"
    silent_trainer(device, callbacks=[average, *callbacks], precision=precision, **options).fit(
        Stock(tuned, Mixup(0.2, 1.0, num_classes=CLASSES)),
        load(Pictures(train.pixels, train.labels, steps), shuffle=True, drop_last=True),
        load(val),
    )


def fit_unregularised(train, val, device, callbacks, **options):
    """The ceiling: the tuned module on batches that are ready on the device."""
    ready = (torch.randn(len(train), 32, 32, 3, device=device).permute(0, 3, 1, 2), train.labels.to(device))
    batches = list(zip(*(tensor.split(BATCH_SIZE) for tensor in ready), strict=True))
    trainer = silent_trainer(device, callbacks=callbacks, precision=_tuned_precision(device), **options)
    trainer.fit(Stock(True, None), DataLoader(batches, None))


def fit_ours(train, val, device, callbacks, *, optimizer="adamw", **options):
    steps = [augment.RandomCrop(32, padding=4), augment.RandomHorizontalFlip(), augment.RandAugment()]
    data = reg.ImageDataModule(
        train.as_tensors(), transform=steps, val_path=val.as_tensors(), test_fraction=0, batch_size=BATCH_SIZE
    )
    module = reg.LitClassifier("small_net", CLASSES, optimizer=optimizer, lr=RATE, weight_decay=DECAY)
    stack = [reg.Mix(CLASSES), reg.EMA(), reg.ExactResume()]
    silent_trainer(device, callbacks=[*stack, *callbacks], **options).fit(module, data)
