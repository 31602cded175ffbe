"""Two frequency masks and two time masks for each sample, on one core, against torchaudio's (install it first)."""

import torch

from benchmarks.timing import compare, markdown_table, ratio
from lightning_reg.augment import SpecAugment


def measure(shape: tuple[int, int, int]) -> list[str]:
    from torchaudio import transforms

    x = torch.randn(shape)
    ours = SpecAugment(freq_masks=2, freq_width=15, time_masks=2, time_width=40, time_share=1.0)
    theirs = transforms.SpecAugment(2, 40, 2, 15, iid_masks=True, zero_masking=True)
    times = compare({"ours": lambda: ours(x), "theirs": lambda: theirs(x[:, None])})
    return [
        "×".join(map(str, shape)),
        f"{times['ours'].median * 1e3:.2f}",
        f"{ratio(times['theirs'], times['ours']):.1f}×",
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(
        markdown_table(
            ["Batch", "ms", "Against torchaudio"], map(measure, [(32, 40, 100), (64, 80, 400), (16, 128, 1600)])
        )
    )
