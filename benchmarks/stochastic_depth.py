"""Forward and backward with `StochasticDepth`, against timm's masking at the same rate, on 96 px images."""

import timm
import torch

from benchmarks.timing import compare, markdown_table, ratio
from lightning_reg.nn.overrides import Overrides
from lightning_reg.nn.stochastic_depth import DroppedBlock, find_blocks

MODELS = {"vit_tiny_patch16_224": {"img_size": 96}, "resnet34": {}, "convnext_atto": {}}


def speed_up(name: str, rate: float) -> str:
    theirs, ours = (timm.create_model(name, num_classes=10, drop_path_rate=r, **MODELS[name]) for r in (rate, 0.0))
    blocks = find_blocks(ours)
    for depth, block in enumerate(blocks, start=1):
        DroppedBlock(block, Overrides()).set_rate(rate * depth / len(blocks))
    x = torch.randn(32, 3, 96, 96)

    def step(model: torch.nn.Module) -> None:
        model.zero_grad()
        model(x).sum().backward()

    times = compare({"timm": lambda: step(theirs), "ours": lambda: step(ours)}, repeats=9)
    return f"{ratio(times['timm'], times['ours']):.2f}× ±{times['ours'].spread:.0%}"


if __name__ == "__main__":
    rows = ([name, speed_up(name, 0.5), speed_up(name, 0.1)] for name in MODELS)
    print(markdown_table(["Model", "Rate 0.5", "Rate 0.1"], rows))
