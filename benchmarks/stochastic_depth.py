"""Forward and backward with `StochasticDepth`, against timm's masking at the same rate, on 96 px images."""

import lightning as L
import timm
import torch

import lightning_reg as reg
from benchmarks.harness import parser_for, silent_trainer
from benchmarks.timing import compare, markdown_table, ratio
from lightning_reg.nn.overrides import Overrides
from lightning_reg.nn.residual_blocks import find_blocks
from lightning_reg.nn.stochastic_depth import DroppedBlock
from lightning_reg.studies.ablate import paired_effect
from lightning_reg.studies.trial import quiet

MODELS = {"vit_tiny_patch16_224": {"img_size": 96}, "resnet34": {}, "convnext_atto": {}}


def speed_up(name: str, rate: float, device: str) -> str:
    theirs, ours = (
        timm.create_model(name, num_classes=10, drop_path_rate=r, **MODELS[name]).to(device) for r in (rate, 0.0)
    )
    blocks = find_blocks(ours)
    for depth, block in enumerate(blocks, start=1):
        DroppedBlock(block, Overrides()).set_rate(rate * depth / len(blocks))
    x = torch.randn(32, 3, 96, 96, device=device)

    def step(model: torch.nn.Module) -> None:
        model.zero_grad()
        model(x).sum().backward()

    times = compare({"timm": lambda: step(theirs), "ours": lambda: step(ours)}, repeats=9)
    return f"{ratio(times['timm'], times['ours']):.2f}× ±{times['ours'].spread:.0%}"


def accuracy(ours: bool, seed: int) -> float:
    """Of a small ViT on the digits at rate 0.3, on a validation split."""
    L.seed_everything(seed, verbose=False)
    size = {
        "img_size": 8,
        "patch_size": 4,
        "in_chans": 1,
        "depth": 6,
        "embed_dim": 48,
        "drop_path_rate": 0.3 * (not ours),
    }
    module = reg.LitClassifier("vit_tiny_patch16_224", 10, model_args=size, lr=3e-3, bf16=False)
    data = reg.ImageDataModule("digits", val_fraction=0.4, test_fraction=0)
    with quiet():
        trainer = silent_trainer(max_epochs=15, check_val_every_n_epoch=15, callbacks=[reg.StochasticDepth(0.3)] * ours)
        trainer.fit(module, data)
    return float(trainer.callback_metrics["val_acc"])


if __name__ == "__main__":
    device = parser_for(__doc__).parse_args().device
    rows = ([name, speed_up(name, 0.5, device), speed_up(name, 0.1, device)] for name in MODELS)
    print(markdown_table(["Model", "Rate 0.5", "Rate 0.1"], rows))
    ours, theirs = ([accuracy(side, seed) for seed in range(5)] for side in (True, False))
    effect, margin = paired_effect(ours, theirs)
    print(f"\nAccuracy over 5 seeds: {sum(ours) / 5:.1%} against {sum(theirs) / 5:.1%}, {effect:+.1%} ±{margin:.1%}")
