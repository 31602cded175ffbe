from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

import lightning_reg as reg
from tests.toys import Toy, assert_same, dataset, fit, loaders


def batches_seen(callbacks, batches):
    seen = []

    class Watching(Toy):
        def training_step(self, batch, batch_idx):
            seen.append(batch)

    fit(
        callbacks,
        make=Watching,
        data=lambda: (DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch),),
        max_epochs=1,
        limit_val_batches=0,
    )
    return seen


@pytest.mark.parametrize(
    ("classes", "epsilon", "expected"), [(3, 0.1, [0.9333, 0.0333, 0.0333]), (5, 0.125, [0.9] + [0.025] * 4)]
)
def test_smoothing_gives_the_known_values(classes, epsilon, expected):
    ((_, y),) = batches_seen([reg.LabelSmoothing(classes, epsilon)], [[torch.zeros(2, 6), torch.tensor([0, -100])]])
    assert y[0].tolist() == pytest.approx(expected, abs=1e-4)
    assert not y[1].any()
    assert reg.hard_labels(y).tolist() == [0, -100]


def test_smoothing_trains_as_torchs_does_and_leaves_validation_alone():
    class InTheLoss(Toy):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.1)

    ours, _ = fit([reg.LabelSmoothing(3)], make=partial(Toy, norm=False))
    theirs, _ = fit(make=partial(InTheLoss, norm=False))
    assert_same(ours, theirs, rtol=0, atol=1e-4)
    assert ours.val_losses == pytest.approx(theirs.val_losses, abs=1e-4)


def test_named_inputs_share_one_pairing_and_the_data_is_untouched():
    labels = torch.arange(5)
    first, second = torch.eye(5), torch.eye(5)[:, :, None, None].repeat(1, 1, 4, 4)
    mix = reg.Mix(5, mixup_alpha=2, input_key=["table", "image"])
    (batch,) = batches_seen([mix], [{"table": first, "image": second, "label": labels}])
    torch.testing.assert_close(batch["table"], batch["label"])
    torch.testing.assert_close(batch["image"].mean(dim=(2, 3)), batch["label"])
    assert not torch.equal(batch["label"], torch.eye(5))
    assert torch.equal(first, torch.eye(5))
    assert torch.equal(labels, torch.arange(5))


def test_a_list_of_ready_batches_is_not_smoothed_again_each_epoch():
    ready = [list(dataset(12, 0).tensors)]
    fit([reg.LabelSmoothing(3), reg.Mix(3)], data=lambda: (DataLoader(ready, batch_size=None), loaders()[1]))
    assert_same(ready[0], list(dataset(12, 0).tensors))


def test_a_tuple_batch_gets_a_fix_that_works():
    class Fixed(Toy):
        def on_before_batch_transfer(self, batch, _):
            return list(batch)

    data = partial(loaders, collate_fn=lambda samples: tuple(default_collate(samples)))
    with pytest.raises(reg.InputError, match=r"tuple.*return list\(batch\)"):
        fit([reg.Mix(3)], data=data)
    assert_same(fit([reg.Mix(3)], data=data, make=Fixed)[0], fit([reg.Mix(3)])[0])


def test_unknown_keys_and_labels_are_named():
    with pytest.raises(reg.InputError, match=r"Set target_key.*\['a', 'b'\]"):
        batches_seen([reg.LabelSmoothing(3)], [{"a": torch.zeros(2), "b": torch.zeros(2)}])
    with pytest.raises(reg.InputError, match="label 2, but num_classes=2"):
        fit([reg.LabelSmoothing(2)])


class SmoothsInItsLoss(Toy):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.2)


class HasASmoothingLayer(Toy):
    def __init__(self):
        super().__init__()
        self.criterion = nn.CrossEntropyLoss(label_smoothing=0.2)


@pytest.mark.parametrize("make", [SmoothsInItsLoss, HasASmoothingLayer])
def test_smoothing_twice_is_an_error(make):
    with pytest.raises(reg.InputError, match=r"smoothed twice.*0\.2"):
        fit([reg.LabelSmoothing(3)], make=make)
    assert fit([reg.EMA()], make=make)[1].global_step == 16


def test_two_smoothing_callbacks_are_an_error():
    with pytest.raises(reg.InputError, match="2 LabelSmoothing callbacks"):
        fit([*reg.recommended(3), reg.LabelSmoothing(3)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: reg.EMA(decay=1.5), "decay: should be less than 1, got 1.5"),
        (lambda: reg.EMA(every_n_steps=True), "every_n_steps: should be a number"),
        (lambda: reg.LabelSmoothing(3, 0), "epsilon: should be greater than 0"),
        (lambda: reg.Mix(3, 0, 0), "nothing would be mixed"),
        (lambda: reg.SWA(start=1.5), "start: should be less than 1"),
        (lambda: reg.EarlyStopping(mode="minimum"), "mode: should be 'min' or 'max'"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
