"""Where augmentation should run when a GPU trains: on the host, in workers, or on the GPU.

On a GPU, each cell is the milliseconds of a whole training step, as the median of turns. The data is in memory.

On a CPU it compares the time that the training process spends in augmenting a batch. For the GPU's path that is the
time to issue its operations, which is measured on as many samples of a tiny size, and so errs low.
"""

import statistics
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch.utils.data import TensorDataset

import lightning_reg as reg
from benchmarks.harness import parser_for, silent_trainer
from benchmarks.timing import compare, markdown_table
from benchmarks.training import Clock
from lightning_reg import augment
from lightning_reg.augment import primitives
from lightning_reg.studies.trial import quiet

CLASSES, STEPS = 10, 30
PLACES = {"Host": (False, 0), "4 workers": (False, 4), "GPU": (True, 0)}


def placed(kind, on_cuda):
    class Placed(kind):
        def _make_stages(self, split):
            return replace(super()._make_stages(split), on_cuda=on_cuda)

    return Placed


def images(side, batch_size, steps=STEPS):
    pixels = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (steps * batch_size, side, side, 3), np.uint8))
    chain = [augment.RandomCrop(side, padding=4), augment.RandomHorizontalFlip(), augment.RandAugment()]
    return reg.ImageDataModule, pixels.permute(0, 3, 1, 2), {"transform": chain, "cache_gb": 8}


def clips(seconds, batch_size, steps=STEPS):
    chain = [augment.PitchShift(p=0.25), augment.TimeStretch(p=0.25), augment.AddNoise(p=0.5)]
    chain += [augment.RandomEqualizer(), augment.SpecAugment(time_warp=5)]
    waves = torch.randn(steps * batch_size, round(seconds * 16_000))
    return reg.AudioDataModule, waves, {"transform": chain, "sample_rate": 16_000}


TINY = {images: 3, clips: 0.05}
CASES = {
    "32 px, batch 64, `small_net`": (partial(images, 32), 64, "small_net"),
    "32 px, batch 512, `small_net`": (partial(images, 32), 512, "small_net"),
    "96 px, batch 128, ResNet-18": (partial(images, 96), 128, "resnet18"),
    "224 px, batch 32, ResNet-18": (partial(images, 224), 32, "resnet18"),
    "224 px, batch 128, ResNet-18": (partial(images, 224), 128, "resnet18"),
    "Clips of 1 s, batch 32": (partial(clips, 1), 32, "audio_net"),
    "Clips of 5 s, batch 32": (partial(clips, 5), 32, "audio_net"),
}


def step_seconds(data, net):
    module, clock = reg.LitClassifier(net, CLASSES, model_args=data.model_args), Clock()
    with quiet():
        callbacks = [reg.Mix(), reg.EMA(), clock]
        silent_trainer("cuda", max_epochs=3, limit_val_batches=0, callbacks=callbacks).fit(module, data)
    return clock.epoch_seconds / STEPS


def data_module(make, batch_size, on_cuda=False, workers=0, steps=STEPS):
    kind, inputs, settings = make(batch_size, steps)
    train = TensorDataset(inputs, torch.arange(len(inputs)) % CLASSES)
    val = TensorDataset(inputs[:CLASSES].flip(-1), torch.arange(CLASSES))
    settings |= {"val_path": val, "test_fraction": 0, "batch_size": batch_size, "num_workers": workers}
    return placed(kind, on_cuda)(train, **settings)


def whole_steps(make, batch_size, net, turns):
    places = [data_module(make, batch_size, *place) for place in PLACES.values()]
    seconds = [[step_seconds(data, net) for data in places] for _ in range(turns)]
    return [statistics.median(column) for column in zip(*seconds, strict=True)]


def host_time(make, batch_size, net, turns):
    def augmenting(make):
        data = data_module(make, batch_size, steps=1)
        stages = data.stages("train")
        return partial(stages.augment, stages.load(data.splits["train"]))

    def issuing():
        with mock.patch.object(primitives, "cpu", primitives.device):
            tiny()

    tiny = augmenting(partial(make.func, TINY[make.func]))
    times = compare({"host": augmenting(make), "issuing": issuing}, repeats=3 * turns, min_seconds=0.2)
    return [timing.median for timing in times.values()]


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    measure, columns = (whole_steps, PLACES) if options.device == "cuda" else (host_time, ["Host", "Issuing to a GPU"])
    print(markdown_table(["Milliseconds", *columns], []), flush=True)
    for name, case in CASES.items():
        cells = (f"{1000 * seconds:.1f}" for seconds in measure(*case, options.turns))
        print(f"| {' | '.join([name, *cells])} |", flush=True)
