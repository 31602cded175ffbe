"""Smoothing and mixing act in the loss, and the step sees its own labels."""

import pickle
from collections import UserDict, namedtuple
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

import lightning_reg as reg
from tests.toys import Toy, assert_same, dataset, fit, loaders, variant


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
    ((_, y),) = batches_seen(
        [reg.LabelSmoothing(classes, epsilon, soft=True)], [[torch.zeros(2, 6), torch.tensor([0, -100])]]
    )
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
    mix = reg.Mix(5, mixup_alpha=2, input_key=["table", "image"], soft=True)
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


def test_a_tuple_batch_trains_as_a_list_does():
    data = partial(loaders, collate_fn=lambda samples: tuple(default_collate(samples)))
    assert_same(fit([reg.Mix(), reg.LabelSmoothing()], data=data)[0], fit([reg.Mix(), reg.LabelSmoothing()])[0])


def in_one_step(callbacks, batch, look, **options):
    """Return what `look` makes of the batch inside `training_step`."""
    found = []

    def training_step(self, batch):
        found.append(look(batch))
        return self.net[0].weight.sum()

    data = DataLoader([batch], batch_size=None, collate_fn=lambda batch: batch)
    make = variant(training_step=training_step)
    fit(callbacks, make=make, data=lambda: (data,), max_epochs=1, limit_val_batches=0, **options)
    return found[0]


LOGITS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 1, 2, 3, 0, 0, 1, 3, 2, 0, 0, 1])
WEIGHTS = torch.tensor([0.1, 1.0, 3.0, 20.0])


def by_definition(labels, epsilon, weight=None, ignore_index=-100):
    """Each sample's loss, and its count in the mean."""
    log_p, counted = LOGITS.log_softmax(1), labels != ignore_index
    own = labels * counted
    counts = counted * (1.0 if weight is None else weight[own])
    return -((1 - epsilon) * log_p[range(12), own] + epsilon * log_p.mean(1)) * counts, counts


def reduced(losses, counts, reduction):
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counts.sum()}[reduction]


LOSSES = {
    "cross_entropy": lambda y, **more: F.cross_entropy(LOGITS, y, **more),
    "layer": lambda y, **more: nn.CrossEntropyLoss(**more)(LOGITS, y),
    "nll_loss": lambda y, **more: F.nll_loss(LOGITS.log_softmax(1), y, **more),
    "rearranged": lambda y, **more: F.cross_entropy(
        LOGITS, y.int().view(3, 4).t().contiguous().t().reshape(-1).long(), **more
    ),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "options", [{}, {"weight": WEIGHTS}, {"ignore_index": 0}, {"weight": WEIGHTS, "ignore_index": 255}]
)
@pytest.mark.parametrize(("mixes", "epsilon"), [(False, 0.2), (True, 0.2), (True, 0.0)])
def test_the_loss_is_the_definitions_with_the_users_weights_and_mean(loss, reduction, options, mixes, epsilon):
    labels = LABELS.masked_fill(LABELS == 1, 255) if options.get("ignore_index") == 255 else LABELS
    callbacks = [reg.Mix(mixup_alpha=2)] * mixes + [reg.LabelSmoothing(epsilon=epsilon or 0.1)] * bool(epsilon)
    shares, found = in_one_step(
        callbacks, (torch.eye(12), labels), lambda b: (b[0], LOSSES[loss](b[1], reduction=reduction, **options))
    )
    # Row i of the input says how much of each sample it holds.
    parts = [by_definition(labels[source].expand(12), epsilon, **options) for source in range(12)]
    losses, counts = ((torch.stack(part, dim=1) * shares).sum(1) for part in zip(*parts, strict=True))
    assert torch.equal(shares, torch.eye(12)) != mixes
    torch.testing.assert_close(found, reduced(losses, counts, reduction))


def test_the_step_sees_plain_labels_drawn_by_their_shares():
    y = torch.randint(2, (8000,), generator=torch.Generator().manual_seed(0))
    x = F.one_hot(y).float()
    mixed, seen = in_one_step([reg.Mix(mixup_alpha=1)], [x, y], lambda batch: batch)
    assert (type(seen), seen.dtype, vars(seen)) == (torch.Tensor, torch.int64, {})
    for low in (0.0, 0.25, 0.5, 0.75):
        alike = (mixed[:, 1] >= low) & (mixed[:, 1] <= low + 0.25)
        assert seen[alike].float().mean().item() == pytest.approx(mixed[alike, 1].mean().item(), abs=0.06)


def test_labels_that_a_step_stores_are_plain_tensors():
    def look(batch):
        F.cross_entropy(LOGITS, batch[1])
        return batch[1] + 1, pickle.dumps(batch[1])

    kept, stored = in_one_step([reg.LabelSmoothing()], [LOGITS, LABELS], look)
    assert type(kept) is type(pickle.loads(stored)) is torch.Tensor
    assert torch.equal(pickle.loads(stored), LABELS)


@pytest.mark.parametrize("pos_weight", [None, torch.tensor([1.0, 5.0, 2.0, 30.0])])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_binary_losses_are_smoothed_and_mixed_while_the_labels_stay_yes_or_no(pos_weight, dtype):
    labels = (LOGITS.roll(1, 0) > 0).to(dtype)

    def look(batch):
        return *batch, F.binary_cross_entropy_with_logits(LOGITS, batch[1].float(), pos_weight=pos_weight)

    shares, seen, found = in_one_step([reg.Mix(mixup_alpha=2), reg.LabelSmoothing()], [torch.eye(12), labels], look)
    assert (seen.dtype, seen.unique().tolist()) == (dtype, [0, 1])
    yes, if_yes, if_no = shares @ labels.float(), F.softplus(-LOGITS), F.softplus(LOGITS)
    weight = 1 if pos_weight is None else pos_weight
    expected = yes * weight * (0.95 * if_yes + 0.05 * if_no) + (1 - yes) * (0.05 * if_yes + 0.95 * if_no)
    torch.testing.assert_close(found, expected.mean())


def test_only_the_batchs_labels_are_smoothed():
    def look(batch):
        others = (torch.arange(12) % 4, torch.zeros_like(batch[1]), F.embedding(batch[1], torch.eye(4)))
        return [F.cross_entropy(LOGITS, y) for y in (batch[1], *others)]

    plain, smoothed = (in_one_step(callbacks, [LOGITS, LABELS], look) for callbacks in ([], [reg.LabelSmoothing()]))
    assert smoothed[0] != plain[0]
    assert smoothed[1:] == plain[1:]


@pytest.mark.parametrize(
    "prepare",
    [
        lambda y: y[y != 255],
        lambda y: torch.arange(256).clamp(max=3)[y],
        lambda y: torch.where(y == 255, -100, y),
        lambda y: y.masked_fill_(y == 255, -100),
        lambda y: torch.cat([y[:6], y[6:]]).clamp(max=3),
    ],
)
def test_labels_may_be_filtered_or_renumbered_on_their_way(prepare):
    def look(batch):
        y = prepare(batch[1])
        return F.cross_entropy(LOGITS[: len(y)], y), y.clone()

    labels = LABELS.masked_fill(LABELS == 1, 255)
    found, seen = in_one_step([reg.Mix(mixup_alpha=2), reg.LabelSmoothing()], [LOGITS, labels], look)
    torch.testing.assert_close(found, F.cross_entropy(LOGITS[: len(seen)], seen, label_smoothing=0.1))


def test_labels_of_a_tensor_subclass_keep_it():
    class Tagged(torch.Tensor):
        pass

    def look(batch):
        return isinstance(batch[1], Tagged), batch[1].long(), F.cross_entropy(LOGITS, batch[1].view(-1))

    is_tagged, kept, loss = in_one_step([reg.LabelSmoothing()], [LOGITS, LABELS.as_subclass(Tagged)], look)
    assert (is_tagged, type(kept), loss) == (True, Tagged, F.cross_entropy(LOGITS, LABELS, label_smoothing=0.1))


def test_a_weighted_l1_loss_keeps_its_weights():
    labels, weight = (LOGITS > 0).float(), LOGITS.abs()
    found = in_one_step([reg.Mix(p=1e-9)], [LOGITS, labels], lambda batch: F.l1_loss(LOGITS, batch[1], weight=weight))
    torch.testing.assert_close(found, F.l1_loss(LOGITS, labels, weight=weight))


@pytest.mark.parametrize(
    "shape", [(), (3,), (1, 1), (5, 1), (1, 2), (2, 3), (1, 1, 30), (1, 2, 2), (1, 3, 3, 3), (1, 2, 2, 2, 2)]
)
def test_inputs_of_every_rank_and_size_are_mixed_with_their_targets(shape):
    values = torch.arange(64) + 0.5
    x = values.view(-1, *[1] * len(shape)).expand(64, *shape).clone()
    mixed, y = in_one_step([reg.Mix(mixup_alpha=4)], [x, values], lambda batch: batch)
    means = mixed.reshape(64, -1).mean(1)
    assert (means != values).float().mean() > 0.9
    torch.testing.assert_close(y, means)


@pytest.mark.parametrize("shape", [(8, 16, 16), (8, 1, 16, 16)])
def test_a_mask_gets_the_box_of_its_image(shape):
    images = torch.arange(8.0).view(8, 1, 1, 1).expand(8, 3, 16, 16).clone()
    batch = {"image": images, "mask": images[:, 0].reshape(shape).long()}
    mixed = in_one_step([reg.Mix(mixup_alpha=0)], batch, lambda batch: batch)
    assert not torch.equal(mixed["mask"], batch["mask"])
    assert torch.equal(mixed["mask"].view(8, 16, 16), mixed["image"][:, 0].long())


Pair = namedtuple("Pair", ["image", "label"])


@dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor
    note: str = ""


@pytest.mark.parametrize(
    ("pack", "unpack", "keys"),
    [
        (Pair, tuple, {}),
        (Record, lambda b: (b.x, b.y), {}),
        (lambda x, y: UserDict(pixel_values=x, labels=y), lambda b: (b["pixel_values"], b["labels"]), {}),
        (lambda x, y: ((x, x), y), lambda b: (b[0][1], b[1]), {}),
        (lambda x, y: (x, {"label": y, "id": y + 9}), lambda b: (b[0], b[1]["label"]), {}),
        (lambda x, y: (x, y, ["a.png"] * 12), lambda b: b[:2], {}),
        (lambda x, y: (x, y + 9, y), lambda b: b[::2], {"target_key": -1}),
        (
            lambda x, y: {"a": {"b": x, "c": [y]}},
            lambda b: (b["a"]["b"], b["a"]["c"][0]),
            {"input_key": "a.b", "target_key": "a.c.0"},
        ),
    ],
)
def test_any_container_gives_the_same_mix(pack, unpack, keys):
    def look(batch):
        x, y = batch
        return x, F.cross_entropy(LOGITS, y)

    found = in_one_step([reg.Mix(**keys)], pack(torch.eye(12), LABELS), lambda batch: look(unpack(batch)))
    assert_same(found, in_one_step([reg.Mix()], [torch.eye(12), LABELS], look))


def test_of_three_entries_mix_asks_and_smoothing_lets_the_loss_tell():
    batch = (LOGITS, LABELS.roll(1), LABELS)
    with pytest.raises(reg.InputError, match=r"Set target_key.*\[0, 1, 2\]"):
        in_one_step([reg.Mix()], batch, len)
    found = in_one_step([reg.LabelSmoothing()], batch, lambda batch: F.cross_entropy(LOGITS, batch[2]))
    assert found == F.cross_entropy(LOGITS, LABELS, label_smoothing=0.1)
    with pytest.raises(reg.InputError, match="Set target_key"):
        in_one_step([reg.LabelSmoothing()], batch, lambda batch: [F.cross_entropy(LOGITS, y) for y in batch[1:]])


@pytest.mark.parametrize(
    ("pack", "unpack", "keys"),
    [
        (lambda x, a, b: {"x": x, "label": a, "coarse_label": b}, dict.values, {}),
        (lambda x, a, b: {"x": x, "start": a, "end": b}, dict.values, {"target_key": ["start", "end"]}),
        (lambda x, a, b: (x, (a, b)), lambda batch: (batch[0], *batch[1]), {"target_key": 1}),
    ],
)
def test_several_sets_of_labels_share_one_mix(pack, unpack, keys):
    def look(batch):
        shares, fine, coarse = unpack(batch)
        return shares, fine, coarse, F.cross_entropy(LOGITS, coarse)

    shares, fine, coarse, loss = in_one_step(
        [reg.Mix(mixup_alpha=4, **keys)], pack(torch.eye(12), LABELS, LABELS // 2), look
    )
    assert not torch.equal(fine, LABELS)
    assert torch.equal(coarse, fine // 2)
    torch.testing.assert_close(loss, F.cross_entropy(LOGITS, shares @ F.one_hot(LABELS // 2, 4).float()))


def test_several_sets_of_labels_are_smoothed():
    smoothing = reg.LabelSmoothing(target_key=[1, 2])
    found = in_one_step(
        [smoothing], (LOGITS, LABELS, LABELS // 2), lambda b: [F.cross_entropy(LOGITS, y.data) for y in b[1:]]
    )
    assert found == [F.cross_entropy(LOGITS, y, label_smoothing=0.1) for y in (LABELS, LABELS // 2)]


def test_a_mask_beside_a_label_is_mixed_and_an_id_is_not():
    images = torch.arange(8.0).view(8, 1, 1, 1).expand(8, 3, 16, 16).clone()
    batch = {"image": images, "mask": images[:, 0].long(), "label": torch.arange(8), "id": torch.arange(8)}
    mixed = in_one_step([reg.Mix(mixup_alpha=0)], batch, lambda batch: batch)
    assert torch.equal(mixed["mask"], mixed["image"][:, 0].long())
    assert not torch.equal(mixed["mask"], batch["mask"])
    assert mixed["id"].tolist() == list(range(8))


def test_a_target_that_would_stay_unmixed_is_named():
    def look(batch):
        return F.cross_entropy(LOGITS, batch["label"]) + F.mse_loss(LOGITS[:, 0], batch["age"])

    batch = {"x": LOGITS, "label": LABELS, "age": LOGITS[:, 1]}
    with pytest.raises(reg.InputError, match=r"'age' is the target of a loss too.*\['label', 'age'\]"):
        in_one_step([reg.Mix()], batch, look)
    with pytest.warns(reg.RegularizationWarning, match="'age'"):
        in_one_step([reg.Mix(target_key="label")], batch, look)


def margin_loss(logits, y):
    return F.cross_entropy(logits - torch.zeros(12, 4).scatter_(1, y[:, None], 0.5), y)


def weighed_afterwards(logits, y):
    return (F.cross_entropy(logits, y, reduction="none") * WEIGHTS[y]).mean()


@pytest.mark.parametrize(("loss", "first_right_step"), [(margin_loss, 0), (weighed_afterwards, 1)])
def test_labels_with_a_second_part_in_the_loss_have_one_value_in_both(loss, first_right_step):
    steps = []

    def training_step(self, batch):
        steps.append((loss(LOGITS, batch[1]), batch[1]))
        return self.net[0].weight.sum()

    data = DataLoader([[LOGITS, LABELS]] * 3, batch_size=None)
    make = variant(training_step=training_step)
    fit([reg.Mix(mixup_alpha=4)], make=make, data=lambda: (data,), max_epochs=1, limit_val_batches=0)
    for found, seen in steps[first_right_step:]:
        torch.testing.assert_close(found, loss(LOGITS, seen))


def test_labels_that_another_regulariser_replaces_lose_their_mix_and_keep_their_smoothing():
    class Reverse(reg.Regularizer):
        def before_batch(self, step):
            step.batch = [part.flip(0) for part in step.batch]

    callbacks = [reg.Mix(mixup_alpha=4), reg.LabelSmoothing(), Reverse()]
    seen, found = in_one_step(callbacks, [LOGITS, LABELS], lambda batch: (batch[1], F.cross_entropy(LOGITS, batch[1])))
    torch.testing.assert_close(found, F.cross_entropy(LOGITS, seen, label_smoothing=0.1))


def test_a_further_pass_on_other_inputs_keeps_the_mix_and_the_smoothing():
    losses = []

    class Again(reg.Regularizer):
        def loss(self, step):
            losses.append((step.loss, step.again([step.inputs.clone(), step.labels]).loss))

    make = variant(training_step=lambda self, batch: F.cross_entropy(self.net[0](batch[0]), batch[1]))
    fit([reg.Mix(mixup_alpha=4), reg.LabelSmoothing(), Again()], make=make, max_steps=2)
    assert_same(*zip(*losses, strict=True))


def test_a_loss_of_ones_own_is_asked_to_take_soft_labels():
    def own(self, batch):
        return -(batch[1] * self(batch[0]).log_softmax(1)).sum(1).mean()

    with pytest.raises(reg.InputError, match=r"reached no cross-entropy.*soft=True"):
        in_one_step([reg.LabelSmoothing()], [LOGITS, LABELS], lambda batch: F.multi_margin_loss(LOGITS, batch[1]))
    with pytest.raises(RuntimeError, match="soft=True"):
        fit([reg.Mix()], make=variant(training_step=own))
    soft = [reg.Mix(3, soft=True), reg.LabelSmoothing(3, soft=True), reg.SWA(0.5)]
    softly, _ = fit(soft, make=partial(variant(training_step=own), norm=False))
    in_the_loss, _ = fit([reg.Mix(), reg.LabelSmoothing(), reg.SWA(0.5)], make=partial(Toy, norm=False))
    assert_same(softly, in_the_loss, rtol=0, atol=1e-4)


def test_what_cannot_be_mixed_is_refused():
    with pytest.raises(reg.InputError, match="token ids"):
        in_one_step([reg.Mix()], [LOGITS.long(), LABELS], len)
    with pytest.raises(reg.InputError, match=r"size \(16, 16\) into targets of shape \(4, 8, 8\)"):
        in_one_step([reg.Mix(mixup_alpha=0)], [torch.ones(4, 3, 16, 16), torch.ones(4, 8, 8).long()], len)
    with pytest.raises(reg.InputError, match="at least 2 samples"):
        in_one_step([reg.Mix()], [LOGITS[:1], LABELS[:1]], len)


def test_a_validation_step_that_calls_the_training_step_is_not_smoothed():
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    stack = partial(map, lambda make: make(), (reg.Mix, reg.LabelSmoothing))
    assert fit(stack(), make=variant(validation_step=validation_step))[0].val_losses == fit(stack())[0].val_losses


def test_each_evaluation_of_lbfgs_gets_the_same_mix():
    seen = []

    def training_step(self, batch, batch_idx):
        seen.append(batch[0])
        return Toy.training_step(self, batch, batch_idx)

    make = variant(
        training_step=training_step, configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters(), max_iter=3)
    )
    fit([reg.Mix()], make=make, max_steps=1)
    assert len(seen) > 1
    assert_same(seen, [seen[0]] * len(seen))


@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_loss_is_smoothed_and_mixed_alike(whole):
    class Inside(nn.Module):
        def forward(self, logits, y):
            return F.cross_entropy(logits.tanh(), y.view(-1))

    class Module(Toy):
        def training_step(self, batch, batch_idx):
            return self.criterion(self(batch[0]), batch[1])

    def make(compiles):
        module = Module()
        module.criterion = torch.compile(Inside(), backend="eager") if compiles and not whole else Inside()
        return torch.compile(module, backend="eager") if compiles and whole else module

    torch._dynamo.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        compiled, plain = (fit([reg.Mix(), reg.LabelSmoothing()], make=partial(make, on))[1] for on in (True, False))
    assert_same(*(list(each.lightning_module.parameters()) for each in (compiled, plain)), rtol=0, atol=1e-4)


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
