"""Where augmentation should run when a GPU trains: on the host, in workers, or on the GPU.

Each cell is the milliseconds of a whole training step, as the median of turns. The data is in memory.
"""

import statistics
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.utils.data import TensorDataset

import lightning_reg as reg
from benchmarks.harness import parser_for, silent_trainer
from benchmarks.timing import markdown_table
from benchmarks.training import Clock
from lightning_reg import augment
from lightning_reg.studies.trial import quiet

CLASSES, STEPS = 10, 30
PLACES = {"Host": (False, 0), "4 workers": (False, 4), "GPU": (True, 0)}


def placed(kind, on_cuda):
    class Placed(kind):
        def _make_stages(self, split):
            return replace(super()._make_stages(split), on_cuda=on_cuda)

    return Placed


def images(side, batch_size):
    pixels = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (STEPS * batch_size, side, side, 3), np.uint8))
    steps = [augment.RandomCrop(side, padding=4), augment.RandomHorizontalFlip(), augment.RandAugment()]
    return reg.ImageDataModule, pixels.permute(0, 3, 1, 2), {"transform": steps, "cache_gb": 8}


def clips(seconds, batch_size):
    steps = [augment.PitchShift(p=0.25), augment.TimeStretch(p=0.25), augment.AddNoise(p=0.5)]
    steps += [augment.RandomEqualizer(), augment.SpecAugment(time_warp=5)]
    waves = torch.randn(STEPS * batch_size, seconds * 16_000)
    return reg.AudioDataModule, waves, {"transform": steps, "sample_rate": 16_000}


CASES = {
    "32 px, batch 64, `small_net`": (partial(images, 32), 64, "small_net"),
    "32 px, batch 512, `small_net`": (partial(images, 32), 512, "small_net"),
    "96 px, batch 128, ResNet-18": (partial(images, 96), 128, "resnet18"),
    "224 px, batch 32, ResNet-18": (partial(images, 224), 32, "resnet18"),
    "224 px, batch 128, ResNet-18": (partial(images, 224), 128, "resnet18"),
    "Clips of 1 s, batch 32": (partial(clips, 1), 32, "audio_net"),
    "Clips of 5 s, batch 32": (partial(clips, 5), 32, "audio_net"),
}


def step_seconds(data, net, device):
    module, clock = reg.LitClassifier(net, CLASSES, model_args=data.model_args), Clock()
    with quiet():
        callbacks = [reg.Mix(), reg.EMA(), clock]
        silent_trainer(device, max_epochs=3, limit_val_batches=0, callbacks=callbacks).fit(module, data)
    return clock.epoch_seconds / STEPS


def measure(make, batch_size, net, options):
    kind, inputs, settings = make(batch_size)
    train = TensorDataset(inputs, torch.arange(len(inputs)) % CLASSES)
    val = TensorDataset(inputs[:CLASSES].flip(-1), torch.arange(CLASSES))
    settings |= {"val_path": val, "test_fraction": 0, "batch_size": batch_size}
    places = {name: placed(kind, gpu)(train, num_workers=count, **settings) for name, (gpu, count) in PLACES.items()}
    turns = [[step_seconds(data, net, options.device) for data in places.values()] for _ in range(options.turns)]
    return [f"{1000 * statistics.median(column):.1f}" for column in zip(*turns, strict=True)]


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of the rows' names")
    parser.set_defaults(device="cuda")
    options = parser.parse_args()
    print(markdown_table(["", *PLACES], []), flush=True)
    for name, case in CASES.items():
        if options.only in name:
            print(f"| {' | '.join([name, *measure(*case, options)])} |", flush=True)
