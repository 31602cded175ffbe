import pickle
import re
from pathlib import Path

import pytest
import torch

from lightning_reg import augment as A

NORMALIZE = A.Normalize([0.5, 0.4, 0.3], [0.2, 0.3, 0.4])


@pytest.mark.parametrize("crop", [A.RandomCrop(20, 3), A.RandomResizedCrop((15, 18))], ids=["crop", "resized"])
@pytest.mark.parametrize("mix", [A.MixUp(num_classes=9), A.CutMix(num_classes=9), A.RandomMix(9, p=0.7)], ids=repr)
def test_fused_steps_equal_the_separate_ones(pictures, backend, crop, mix):
    images, labels = pictures(9), torch.arange(9)
    flip, policy = A.RandomHorizontalFlip(), A.RandAugment()
    expected = mix(NORMALIZE(policy(flip(crop(images)))), labels)
    torch.manual_seed(0)
    compose = pickle.loads(pickle.dumps(A.Compose([crop, flip, policy, NORMALIZE, mix])))
    torch.testing.assert_close(compose(images, labels), expected)


def test_a_subclass_is_not_fused_away(pictures):
    class Blank(A.RandomHorizontalFlip):
        def __call__(self, images):
            return images * 0

    assert not A.Compose([A.RandomCrop(8), Blank()])(pictures()).any()


def test_any_callable_is_a_step_and_labels_pass_through(pictures):
    images, labels = pictures(), torch.arange(6)
    compose = A.Compose([torch.bitwise_not, lambda batch: batch[:, :1]])
    assert torch.equal(compose(images), 255 - images[:, :1])
    assert compose(images, labels)[1] is labels


def test_mixing_needs_labels_and_gets_them_when_nested(pictures):
    compose = A.Compose([A.Compose([NORMALIZE, A.MixUp(num_classes=6)])])
    assert compose(pictures(), torch.arange(6))[1].shape == (6, 6)
    with pytest.raises(TypeError, match=r"compose\(x, y\)"):
        compose(pictures())


def test_the_manuals_examples_run():
    manual = (Path(__file__).parents[2] / "docs" / "augmentation.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
