"""Images a second on one core, against albumentations, timm and torchvision. Prints Markdown.

With --device cuda ours runs there. The peers stay on the CPU, where their loaders run them.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

from benchmarks.augment_peers import CLASSES, MEAN, STD, Calls, Peers
from benchmarks.harness import parser_for
from benchmarks.timing import compare, markdown_table, ratio
from lightning_reg import augment

OURS = "lightning_reg"
LIBRARIES = [OURS, "albumentations", "timm", "torchvision"]
PIPELINE_SHAPES = [(32, 128), (224, 64), (16, 512), (32, 16), (64, 256), (96, 50), (160, 32), (384, 16)]
ALONE_SHAPES = [(32, 128), (224, 32)]


def load(photos: Path | None, size: int, count: int) -> np.ndarray:
    """N×H×W×C photographs, or smooth random pictures."""
    rng = np.random.default_rng(0)
    if photos is None:
        pictures = [Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)) for _ in range(count)]
    else:
        paths = sorted(path for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
        if not paths:
            raise SystemExit(f"No JPEG or PNG files under {photos}.")
        pictures = [Image.open(paths[i]).convert("RGB") for i in rng.integers(len(paths), size=count)]
    return np.stack([np.asarray(picture.resize((size, size))) for picture in pictures])


def pipeline(x: torch.Tensor, y: torch.Tensor) -> Callable[[], Any]:
    transforms = [
        augment.RandomCrop(x.shape[2], padding=4),
        augment.RandomHorizontalFlip(),
        augment.RandAugment(2, 9),
        augment.Normalize(MEAN, STD),
        augment.MixUp(alpha=0.2, num_classes=CLASSES),
    ]
    return partial(augment.Compose(transforms), x, y)


def alone(x: torch.Tensor, y: torch.Tensor) -> Calls:
    size, floats = x.shape[2], augment.Normalize(MEAN, STD)(x)
    transforms = {
        "RandomCrop": augment.RandomCrop(size, 4),
        "RandomHorizontalFlip": augment.RandomHorizontalFlip(),
        "RandomResizedCrop": augment.RandomResizedCrop(size),
        "RandomResizedCrop to half size": augment.RandomResizedCrop(size // 2),
        "RandomRotation": augment.RandomRotation(30),
        "RandomRotation, bilinear": augment.RandomRotation(30, "bilinear"),
        "ColorJitter": augment.ColorJitter(0.4, 0.4, 0.4, 0.1),
        "GaussianNoise": augment.GaussianNoise(),
        "RandAugment": augment.RandAugment(2, 9),
        "AutoAugment": augment.AutoAugment(),
        "TrivialAugmentWide": augment.TrivialAugmentWide(),
        "AugMix": augment.AugMix(),
        "RandomErasing": augment.RandomErasing(),
        "Normalize": augment.Normalize(MEAN, STD),
    }
    mixers = {
        "MixUp": augment.MixUp(alpha=0.2, num_classes=CLASSES),
        "CutMix": augment.CutMix(num_classes=CLASSES),
        "RandomMix": augment.RandomMix(CLASSES),
    }
    return {name: partial(transform, x) for name, transform in transforms.items()} | {
        name: partial(mixer, floats, y) for name, mixer in mixers.items()
    }


def measure(ours: Callable[[], Any], peers: Calls, count: int, repeats: int) -> list[str]:
    """Each library's rate in its fastest form, our lead over the fastest of them, and our spread."""
    timings = compare({OURS: ours} | peers, repeats, min_seconds=0.04)
    cells = []
    for library in LIBRARIES:
        medians = [timing.median for name, timing in timings.items() if name.startswith(library)]
        cells.append(f"{count / min(medians):,.0f}" if medians else "")
    fastest = min((timings[name] for name in peers), key=lambda timing: timing.median)
    return [*cells, f"{ratio(fastest, timings[OURS]):.1f}×", f"{timings[OURS].spread:.0%}"]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of photographs; default: generated pictures")
    parser.add_argument("--only", choices=["pipeline", "alone"])
    parser.add_argument("--shapes", nargs="+", type=lambda text: tuple(map(int, text.split("x"))))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)

    def batch(size: int, count: int) -> tuple[torch.Tensor, torch.Tensor, Peers]:
        pixels, labels = load(options.photos, size, count), torch.arange(count) % CLASSES
        x = torch.from_numpy(pixels).permute(0, 3, 1, 2)
        return x.to(options.device), labels.to(options.device), Peers(pixels, labels)

    columns = [*LIBRARIES, "Against the fastest peer", "Spread"]
    if options.only != "alone":
        rows = []
        for size, count in options.shapes or PIPELINE_SHAPES:
            x, y, peers = batch(size, count)
            cells = measure(pipeline(x, y), peers.pipeline(), count, options.repeats)
            rows.append([f"{size} px, batch {count}", *cells])
        print("Pad-4 crop, flip, RandAugment(2, 9), normalise and MixUp, in images a second:\n")
        print(markdown_table(["", *columns], rows), end="\n\n", flush=True)
    if options.only != "pipeline":
        for size, count in options.shapes or ALONE_SHAPES:
            x, y, peers = batch(size, count)
            theirs = peers.alone()
            rows = [[name, *measure(call, theirs[name], count, options.repeats)] for name, call in alone(x, y).items()]
            print(f"Each transform alone at {size} px, batch {count}, in images a second:\n")
            print(markdown_table(["", *columns], rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
