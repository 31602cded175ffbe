"""Only what changes is copied or averaged, and what changes during the fit is followed."""

import copy
import gc
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import lightning_reg as reg
from tests.callbacks.test_averaging import CLOSE, fit_recorded, moving_average
from tests.toys import L, Record, Toy, assert_same, fit, save_all, val_loss, variant, weights

MEGABYTE = 2**20


def everything():
    return [*reg.recommended(3), reg.SWA(1), reg.SAM(), reg.WeightPenalty(l1=1e-3), reg.SpectralNorm(3, include="net")]


def bytes_in_tensors():
    gc.collect()
    with warnings.catch_warnings(action="ignore"):
        tensors = [o for o in gc.get_objects() if type(o) in (torch.Tensor, nn.Parameter) and o.layout == torch.strided]
    return sum({t.untyped_storage()._cdata: t.untyped_storage().nbytes() for t in tensors if not t.is_meta}.values())


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


FROZEN = {
    "parameter": lambda: frozen(torch.randn(1024, 1024)),
    "in no optimizer": lambda: nn.Parameter(torch.randn(1024, 1024)),
    "without a gradient": lambda: nn.Parameter(torch.randn(1024, 1024)),
    "half": lambda: frozen(torch.randn(2048, 1024).bfloat16()),
    "float8": lambda: frozen(torch.randn(2048, 2048).to(torch.float8_e4m3fn)),
    "int8": lambda: frozen(torch.ones(2049, 2047, dtype=torch.int8)),
    "channels last": lambda: frozen(torch.randn(64, 64, 16, 16).contiguous(memory_format=torch.channels_last)),
    "buffer": lambda: nn.Buffer(torch.randn(1024, 1024)),
    "sparse": lambda: nn.Buffer(torch.randn(512, 512).to_sparse()),
    "sparse rows": lambda: nn.Buffer(torch.randn(512, 512).to_sparse_csr()),
}


@pytest.mark.parametrize("kind", FROZEN)
def test_frozen_weights_cost_no_memory_and_no_disk(kind):
    class WithBase(Toy):
        def __init__(self):
            super().__init__()
            self.base, self.held = FROZEN[kind](), []

        def configure_optimizers(self):
            return torch.optim.Adam((self.net if kind == "in no optimizer" else self).parameters(), 0.05)

        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["base"]
            if self.current_epoch == 2:
                self.held.append(bytes_in_tensors())

    module = WithBase()
    before = bytes_in_tensors()
    fit([*everything(), save_all()], make=lambda: module, max_epochs=3)
    assert max(*module.held, bytes_in_tensors()) - before < MEGABYTE / 4
    assert max(path.stat().st_size for path in Path("checkpoints").iterdir()) < MEGABYTE / 8


def worsening(module, batch):
    """From the third epoch on the labels are wrong, so that an earlier one is the best."""
    return F.cross_entropy(module(batch[0]), (batch[1] + (module.current_epoch >= 2)) % 3)


UPDATES = {
    "data": lambda own, other: own.data.lerp_(other.data, 0.5),
    "rebound data": lambda own, other: setattr(own, "data", (own.data + other.data) / 2),
    "no_grad": torch.no_grad()(lambda own, other: own.copy_(other)),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("first_epoch", [0, 3])
def test_a_teacher_that_is_updated_by_hand_is_restored_and_resumed(update, first_epoch):
    class Taught(Toy):
        def __init__(self):
            super().__init__(norm=False)
            self.net[0] = nn.Sequential(nn.Linear(6, 4000), nn.Linear(4000, 8))  # too large for a spare by its size
            self.teacher = copy.deepcopy(self.net).requires_grad_(False).eval()

        def forward(self, x):
            return self.net(x) + self.teacher(x)

        def training_step(self, batch):
            for pair in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                if self.current_epoch >= first_epoch:
                    UPDATES[update](*pair)
            return worsening(self, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.net.parameters(), 0.003)

    scored = Record("on_validation_end")
    module, fitted = fit([*reg.recommended(), scored, save_all()], make=Taught, max_epochs=5)
    assert fitted.early_stopping_callback.best.epoch < 3
    assert_same(module, scored.seen[fitted.early_stopping_callback.best.epoch])
    resumed, _ = fit(reg.recommended(), make=Taught, max_epochs=5, seed=1, ckpt_path="checkpoints/step=12.ckpt")
    assert resumed.val_losses == module.val_losses[3:]
    assert_same(resumed, module)
    unwatched, _ = fit([reg.EMA()], make=Taught, max_epochs=5)
    assert unwatched.val_losses == module.val_losses


class Unfreezing(Toy):
    def __init__(self):
        super().__init__()
        self.net[:2].requires_grad_(False)

    def on_train_epoch_start(self):
        self.net.requires_grad_(True) if self.current_epoch == 3 else None

    training_step = worsening


def test_a_layer_that_is_unfrozen_is_averaged_from_then_on_and_restored_from_before():
    module, history = fit_recorded([reg.EMA(0.6)], make=Unfreezing, max_epochs=5)
    expected = moving_average(history, [min(0.6, (1 + t) / (10 + t)) for t in range(20)])
    assert_same(
        dict(module.named_parameters()), {name: expected[name] for name, _ in module.named_parameters()}, **CLOSE
    )
    module, _ = fit([*reg.recommended(), save_all()], make=Unfreezing, max_epochs=5)
    assert torch.equal(module.net[0].weight, history[0]["net.0.weight"])
    assert val_loss(module) == pytest.approx(min(module.val_losses), abs=1e-6)
    resumed, _ = fit(reg.recommended(), make=Unfreezing, max_epochs=5, seed=1, ckpt_path="checkpoints/step=8.ckpt")
    assert (resumed.val_losses, weights(resumed).keys()) == (module.val_losses[2:], weights(module).keys())
    assert_same(resumed, module)


def add_to_optimizer(module, layer):
    module.trainer.optimizers[0].add_param_group({"params": list(layer.parameters())})


def replace_head(module):
    module.net[4] = nn.Linear(8, 3)
    add_to_optimizer(module, module.net[4])


def add_layer(module):
    module.net.append(nn.Linear(3, 3))
    add_to_optimizer(module, module.net[5])


def widen_head(module):
    for weight in module.net[4].parameters():
        weight.data, weight.grad = torch.cat([weight.data, weight.data[:1]]), None
        module.trainer.optimizers[0].state.pop(weight)


def changing(change, hook="on_train_epoch_start"):
    return variant(training_step=worsening, **{hook: lambda self: change(self) if self.current_epoch == 3 else None})


@pytest.mark.parametrize("change", [replace_head, add_layer, widen_head])
def test_a_new_layer_gets_an_average_of_its_own(change):
    start = Record("on_train_batch_start")
    module, history = fit_recorded([reg.EMA(0.6), start], make=changing(change), max_epochs=5)
    name = list(history[-1])[-1]
    own = [{name: state[name]} for state in (start.seen[12], *history[13:])]
    expected = moving_average(own, [min(0.6, (1 + t) / (10 + t)) for t in range(8)])
    assert_same({name: module.state_dict()[name]}, expected, **CLOSE)


@pytest.mark.filterwarnings("ignore:The best weights so far")
@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_validation_epoch_end", "on_train_epoch_end"])
@pytest.mark.parametrize("change", [replace_head, add_layer, widen_head])
def test_what_was_scored_is_delivered_whenever_layers_change(change, hook):
    module, fitted = fit([*everything(), reg.MaxNorm(0.9)], make=changing(change, hook), max_epochs=6)
    assert val_loss(module) == pytest.approx(fitted.early_stopping_callback.best.score, abs=1e-6)
    assert (fitted.early_stopping_callback.best.epoch < 3) == (change is replace_head)
    assert module.net[-1].weight.norm(dim=1).max() <= 0.9 + 1e-6


def test_a_large_frozen_weight_that_is_written_to_late_is_named():
    class Late(Toy):
        def __init__(self):
            super().__init__()
            self.table = frozen(torch.zeros(100_000))

        def forward(self, x):
            return self.net(x) * (1 + self.table[7])

        def on_train_epoch_start(self):
            self.table.data[7] += self.current_epoch == 3

        training_step = worsening

    with pytest.warns(reg.RegularizationWarning, match="'table', which was frozen, has been written to"):
        module, fitted = fit(reg.recommended(), make=Late, max_epochs=6)
    assert val_loss(module) == pytest.approx(fitted.early_stopping_callback.best.score, abs=1e-6)


def test_buffers_that_hold_state_are_not_blended():
    class Queueing(Toy):
        def __init__(self):
            super().__init__()
            self.queue, self.steps = nn.Buffer(torch.zeros(4, 6)), nn.Buffer(torch.zeros(()))
            self.net[4] = nn.utils.parametrizations.spectral_norm(self.net[4])

        def training_step(self, batch, batch_idx):
            self.queue[batch_idx] = batch[0][0]
            self.steps += 1
            return super().training_step(batch, batch_idx)

    module, history = fit_recorded([reg.EMA(0.9), reg.SWA(1)], make=Queueing)
    for name in ("queue", "steps", "net.4.parametrizations.weight.0._u"):
        assert torch.equal(module.state_dict()[name], history[-1][name])
    assert not torch.equal(module.net[1].branch[1].running_mean, history[-1]["net.1.branch.1.running_mean"])


class Folding(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.delta = nn.Linear(8, 3).requires_grad_(False), nn.Parameter(torch.zeros(3, 8))
        self.folded = False

    def fold(self, folded):
        if folded != self.folded:
            self.base.weight.data += self.delta.data * (1 if folded else -1)
            self.folded = folded

    def train(self, mode=True):
        self.fold(not mode)
        return super().train(mode)

    def forward(self, x):
        return self.base(x) if self.folded else self.base(x) + x @ self.delta.T


class Caching(nn.Linear):
    """As LeViT's attention does."""

    def __init__(self):
        super().__init__(8, 3)
        self.cache = {}

    def train(self, mode=True):
        self.cache = {} if mode else self.cache
        return super().train(mode)

    def forward(self, x):
        return F.linear(
            x, self.weight if self.training else self.cache.setdefault("weight", self.weight.detach().clone())
        )


@pytest.mark.filterwarnings("error::lightning_reg.RegularizationWarning")
@pytest.mark.parametrize("layer", [Folding, Caching])
@pytest.mark.parametrize("interval", [1.0, 0.5])
@pytest.mark.parametrize("calls_train", [True, False])
def test_layers_that_fold_or_cache_for_evaluation_stay_right(layer, interval, calls_train):
    def make():
        module = variant(training_step=worsening, **{"on_validation_model_train": Toy.train} if calls_train else {})()
        module.net[4] = layer()
        return module

    saver = L.callbacks.ModelCheckpoint(monitor="val_loss")
    module, _ = fit([*reg.recommended(), saver], make=make, val_check_interval=interval, num_sanity_val_steps=0)
    loaded = make()
    loaded.load_state_dict(torch.load(saver.best_model_path)["state_dict"])
    assert [val_loss(module), val_loss(loaded)] == pytest.approx([min(module.val_losses)] * 2, abs=1e-5)
    assert len(set(module.val_losses)) == len(module.val_losses)


@pytest.mark.filterwarnings("error::lightning_reg.RegularizationWarning")
@pytest.mark.parametrize("end", ["on_validation_epoch_end", "on_validation_end"])
def test_an_adapter_that_the_modules_own_hooks_merge_for_validation(end):
    def make():
        hooks = {"on_validation_start": lambda self: self.net[4].fold(True)}
        module = variant(training_step=worsening, **hooks, **{end: lambda self: self.net[4].fold(False)})()
        module.net[4] = Merging()
        return module

    class Merging(Folding):
        train = nn.Module.train

    module, fitted = fit([*reg.recommended(), save_all()], make=make)
    assert val_loss(module) == pytest.approx(fitted.early_stopping_callback.best.score, abs=1e-5)
    assert "net.4.base.weight" not in torch.load("checkpoints/step=16.ckpt")["lightning_reg"]["live_weights"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("interval", [1.0, 0.5])
@pytest.mark.parametrize("others", [[], [reg.EMA]])
@pytest.mark.parametrize("end", ["on_validation_epoch_end", "on_validation_end"])
def test_weights_that_the_user_swaps_in_for_validation_are_the_ones_delivered(order, interval, others, end):
    def swap_in(self, trainer, module):
        self.before = module.net[4].weight.data.clone()
        module.net[4].weight.data *= 0.5

    def swap_out(self, trainer, module):
        module.net[4].weight.data.copy_(self.before)

    own = variant(L.Callback, on_validation_start=swap_in, **{end: swap_out})()
    saver, live = L.callbacks.ModelCheckpoint(monitor="val_loss"), Record("on_train_batch_end")
    stack = [own, reg.EarlyStopping(), *(make() for make in others)][::order]
    module, _ = fit([*stack, saver, live], val_check_interval=interval)
    delivered = [val_loss(module), val_loss(Toy.load_from_checkpoint(saver.best_model_path))]
    assert delivered == pytest.approx([min(module.val_losses)] * 2, abs=1e-6)
    assert_same(live.seen, fit_recorded([], val_check_interval=interval)[1][1:])


def test_an_optimizer_with_an_average_of_its_own_is_left_to_it():
    class Shifting(torch.optim.SGD):
        shift = 0

        def train(self, shift=0):
            for weight in self.param_groups[0]["params"]:
                weight.data += shift - self.shift
            self.shift = shift

        def eval(self):
            self.train(0.01)

    make = variant(
        configure_optimizers=lambda self: Shifting(self.parameters(), 0.1),
        on_validation_start=lambda self: self.trainer.optimizers[0].eval(),
        on_train_batch_start=lambda self, *_: self.trainer.optimizers[0].train(),
    )
    module, _ = fit(reg.recommended(), make=make)
    assert module.val_losses == fit(make=make)[0].val_losses
    assert val_loss(module) == pytest.approx(min(module.val_losses), abs=1e-6)


@pytest.mark.filterwarnings("ignore:The best weights so far")
def test_pruning_between_epochs_is_followed():
    make = changing(lambda module: prune.l1_unstructured(module.net[0], "weight", 0.5))
    module, fitted = fit(reg.recommended(), make=make, max_epochs=6)
    assert val_loss(module) == pytest.approx(fitted.early_stopping_callback.best.score, abs=1e-6)


def test_an_average_follows_the_steps_of_its_own_optimizer():
    class Alternating(Toy):
        def __init__(self):
            super().__init__(norm=False)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers(use_pl_optimizer=False)[: 1 + (batch_idx == 3)]:
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(F.cross_entropy(self(batch[0]), batch[1]))
                optimizer.step()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.net[:2], self.net[2:])]

    module, history = fit_recorded([reg.EMA(0.9, warmup=False)], make=Alternating)
    often, rarely = moving_average(history, [0.9] * 16), moving_average(history[::4], [0.9] * 4)
    assert_same(module, {name: (often if name < "net.2" else rarely)[name] for name in often}, **CLOSE)


@pytest.mark.parametrize("averager", [reg.EMA, partial(reg.SWA, 1)])
@pytest.mark.parametrize("choice", [{"include": "net.[01]"}, {"exclude": ["net.2", "net.4"]}])
def test_include_and_exclude_choose_what_is_averaged(averager, choice):
    module, history = fit_recorded([averager(**choice)], make=partial(Toy, norm=False))
    whole = weights(fit([averager()], make=partial(Toy, norm=False))[0])
    assert_same(module, {name: (whole if name < "net.2" else history[-1])[name] for name in whole})
    with pytest.raises(reg.InputError, match="matches nothing"):
        fit([averager(include="nett")])
    with pytest.raises(reg.InputError, match="no weight to average"):
        fit([averager(exclude="net")])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_averaged_lends_the_evaluated_weights_to_a_training_hook(precision):
    class Sampling(Toy):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            with reg.averaged(self):
                self.answers = self.net[0](torch.ones(1, 6)), weights(self)
            return loss

        def on_train_epoch_end(self):
            with reg.averaged(self):
                self.lent = weights(self)

    module, history = fit_recorded([reg.EMA(0.9)], make=Sampling, precision=precision)
    assert_same(module, module.lent)
    assert_same(history, fit_recorded([], precision=precision)[1])
    answer, lent = module.answers
    with torch.autocast("cpu", enabled=precision != "32-true"), reg.averaged(module):
        assert torch.equal(answer, F.linear(torch.ones(1, 6), lent["net.0.weight"], lent["net.0.bias"]))
