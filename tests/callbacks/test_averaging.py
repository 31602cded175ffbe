import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import update_bn

import lightning_reg as reg
from tests.toys import L, Record, Toy, assert_same, fit, loaders, net, save_all, val_loss


def moving_average(history, decays):
    average = history[0]
    for current, decay in zip(history[1:], decays, strict=True):
        average = {
            k: decay * average[k].double() + (1 - decay) * v if v.is_floating_point() else v for k, v in current.items()
        }
    return {k: v.to(history[0][k].dtype) for k, v in average.items()}


def fit_recorded(callbacks, **options):
    start, steps = Record("on_train_start"), Record("on_train_batch_end")
    module, _ = fit([*callbacks, start, steps], **options)
    return module, [*start.seen, *steps.seen]


CLOSE = {"rtol": 1e-5, "atol": 1e-6}


def test_without_warm_up_ema_is_the_formula():
    module, history = fit_recorded([reg.EMA(0.9, warmup=False)])
    assert_same(module, moving_average(history, [0.9] * 16), **CLOSE)


def test_warm_up_lets_the_window_grow():
    module, history = fit_recorded([reg.EMA(0.6)])
    assert_same(module, moving_average(history, [min(0.6, (1 + t) / (10 + t)) for t in range(16)]), **CLOSE)


def test_the_default_is_safe_on_a_short_run():
    live, safe, unsafe = (val_loss(fit(c, max_epochs=2)[0]) for c in ([], [reg.EMA()], [reg.EMA(warmup=False)]))
    assert safe < live + 0.05 < unsafe


def test_rarer_updates_keep_the_window():
    module, history = fit_recorded([reg.EMA(0.9, warmup=False, every_n_steps=4)])
    assert_same(module, moving_average(history[::4], [0.9**4] * 4), **CLOSE)


def test_a_delayed_ema_validates_the_live_weights_until_it_starts():
    module, history = fit_recorded([reg.EMA(0.9, warmup=False, start_step=9)])
    assert module.val_losses[:2] == fit()[0].val_losses[:2]
    assert_same(module, moving_average(history[9:], [0.9] * 7), **CLOSE)


def test_an_ema_that_would_never_update_is_refused():
    with pytest.raises(reg.InputError, match="first update at step 17, but the run has 16"):
        fit([reg.EMA(every_n_steps=17)])


def test_accumulated_batches_are_one_update():
    module, history = fit_recorded([reg.EMA(0.9, warmup=False)], accumulate_grad_batches=2)
    assert_same(module, moving_average(history[::2], [0.9] * 8), **CLOSE)


class TwoOptimizers(Toy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(F.cross_entropy(self(batch[0]), batch[1]))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.net[:2], self.net[2:])]


def test_two_optimizers_are_one_update():
    module, history = fit_recorded([reg.EMA(0.9, warmup=False, every_n_steps=2)], make=TwoOptimizers)
    assert_same(module, moving_average(history[::2], [0.81] * 8), **CLOSE)


def test_an_optimizer_that_calls_its_parent_is_one_update():
    class Wrapped(torch.optim.Adam):
        def step(self, closure=None):
            return super().step(closure)

    class Module(Toy):
        def configure_optimizers(self):
            return Wrapped(self.parameters(), 0.05)

    plain, _ = fit([reg.EMA(), reg.WeightPenalty(l1=0.01)])
    assert_same(fit([reg.EMA(), reg.WeightPenalty(l1=0.01)], make=Module)[0], plain)


def grad_scaler():
    return L.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=128.0))


@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_the_grad_scaler_skips_change_nothing(fused):
    class Overflowing(Toy):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (torch.inf if batch_idx % 2 == 0 else 1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05, fused=fused)

    callbacks = [reg.EMA(0.9, warmup=False), reg.WeightPenalty(l1=0.01)]
    module, history = fit_recorded(callbacks, make=lambda: Overflowing(norm=False), plugins=grad_scaler(), max_epochs=2)
    assert_same(history[1::2], history[:-1:2])
    expected = moving_average(history[::2], [0.9] * 4)
    assert_same(module, {k: v * (history[-1][k] != 0) for k, v in expected.items()}, **CLOSE)


class Awkward(Toy):
    """Has every kind of tensor, and cannot be copied."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()
        self.net[2].branch[0].weight = self.net[1].branch[0].weight
        self.frozen = nn.Parameter(torch.tensor([0.1, 0.7]), requires_grad=False)
        self.phase = nn.Parameter(torch.tensor([1 + 2j]), requires_grad=False)
        self.register_buffer("large_count", torch.tensor(2**40 + 1))
        self.register_buffer("flags", torch.tensor([True, False]))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("rebound", torch.zeros(()))
        self.register_buffer("scratch", torch.zeros(()), persistent=False)
        self.register_buffer("absent", None)

    def setup(self, stage):
        self.late = nn.Linear(3, 3)

    def configure_model(self):
        self.later = nn.Linear(3, 3)

    def forward(self, x):
        if self.training:
            self.large_count += 1
            self.rebound = self.rebound + 1
            self.scratch += 1
        return self.later(self.late(self.net(x)))


def test_every_kind_of_tensor_survives():
    module, history = fit_recorded([reg.EMA(0.9, warmup=False), save_all()], make=Awkward)
    assert_same(
        module,
        moving_average(history, [0.9] * 16)
        | {"rebound": torch.tensor(16.0)}
        | {k: history[0][k] for k in ("mask", "phase")},
        **CLOSE,
    )
    assert (module.large_count, module.scratch) == (2**40 + 17, 16)
    stored = torch.load("checkpoints/step=16.ckpt")["state_dict"]
    assert stored["net.1.branch.0.weight"].data_ptr() == stored["net.2.branch.0.weight"].data_ptr()


def test_lazy_layers_are_averaged():
    def lazy():
        module = Toy()
        module.net[0] = nn.LazyLinear(8)
        return module

    steps = Record("on_train_batch_end")
    module, _ = fit([reg.EMA(0.5, warmup=False), steps], make=lazy, num_sanity_val_steps=0, max_epochs=8)
    assert_same(module, moving_average(steps.seen, [0.5] * 31), **CLOSE)


def test_half_precision_weights_have_a_full_precision_average():
    ema = reg.EMA(0.9999, warmup=False)
    _, history = fit_recorded([ema], precision="bf16-true")
    expected = moving_average([{"w": step["net.0.weight"].double()} for step in history], [0.9999] * 16)["w"]
    average = ema.average()["net.0.weight"]
    assert not torch.equal(average, history[0]["net.0.weight"].float())
    torch.testing.assert_close(average, expected.float(), rtol=0, atol=1e-6)


def test_settings_given_now_win():
    fit([reg.EMA(0.9), save_all()], max_epochs=1)
    live = Record("on_train_batch_end")
    module, _ = fit([reg.EMA(0.0), live], ckpt_path="checkpoints/step=4.ckpt")
    assert_same(module, live.seen[-1])


@pytest.mark.parametrize(
    ("start", "length", "steps"),
    [(0.5, {"max_epochs": 4}, [12, 16]), (1, {"max_epochs": 4}, [8, 12, 16]), (0.5, {"max_steps": 14}, [8, 12, 14])],
)
def test_swa_is_the_mean_of_the_checkpoints_with_the_last(start, length, steps):
    module, history = fit_recorded([reg.SWA(start)], make=lambda: Toy(norm=False), **length)
    assert len(history) == steps[-1] + 1
    assert_same(module, {k: torch.stack([history[s][k] for s in steps]).mean(0) for k in history[0]}, **CLOSE)


@pytest.mark.parametrize("base", [Toy, TwoOptimizers])
def test_swa_is_scored_with_fresh_statistics_of_the_inputs_that_the_net_really_gets(base):
    class Preprocessing(base):
        steps_finished = 0

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] + 3, batch[1]]

        def training_step(self, batch, batch_idx):
            self.log("before_the_net", 1.0, on_step=True)
            loss = super().training_step([batch[0] * 2, batch[1]], batch_idx)
            self.steps_finished += 1
            return loss

    scored = Record("on_validation_start")
    module, _ = fit([reg.SWA(0.5), scored], make=Preprocessing, data=lambda: loaders(shuffle=False))
    expected = net()
    expected.load_state_dict(module.net.state_dict())
    update_bn([(x + 3) * 2 for x, _ in loaders(shuffle=False)[0]], expected)
    for name, value in module.net.named_buffers():
        if "running" in name:
            torch.testing.assert_close(value, expected.get_buffer(name))
    assert_same(module, scored.seen[-1])
    assert module.steps_finished == 16


def test_swa_follows_a_manual_step_with_two_passes_and_a_hook_that_changes_the_batch():
    class TwoViews(TwoOptimizers):
        def on_train_batch_start(self, batch, batch_idx):
            batch[0] = batch[0] / 10

        def training_step(self, batch, batch_idx):
            for optimizer, scale in zip(self.optimizers(), (1, 5), strict=True):
                optimizer.zero_grad()
                self.manual_backward(F.cross_entropy(self(batch[0] * scale), batch[1]))
                optimizer.step()

    options = {"make": TwoViews, "data": lambda: loaders(shuffle=False)}
    module, history = fit_recorded([reg.SWA(0.5)], **options)
    assert_same(history, fit_recorded([], **options)[1])
    expected = net()
    expected.load_state_dict(module.net.state_dict())
    update_bn([x / 10 * scale for x, _ in loaders(shuffle=False)[0] for scale in (1, 5)], expected)
    torch.testing.assert_close(module.net[1].branch[1].running_var, expected[1].branch[1].running_var)


def test_an_optimizer_made_during_the_fit_is_followed():
    class Unfreezing(Toy):
        def on_train_epoch_start(self):
            self.trainer.strategy.setup_optimizers(self.trainer)

    module, history = fit_recorded([reg.EMA(0.9, warmup=False)], make=Unfreezing)
    assert_same(module, moving_average(history, [0.9] * 16), **CLOSE)


@pytest.mark.parametrize("interval", [1.0, 0.5])
def test_a_buffer_that_validation_writes_is_kept(interval):
    class Tuning(Toy):
        def __init__(self):
            super().__init__()
            self.register_buffer("threshold", torch.zeros(()))

        def on_validation_epoch_end(self):
            self.threshold.fill_(self.global_step)

    module, _ = fit([reg.EMA(), save_all()], make=Tuning, val_check_interval=interval)
    checkpoint = torch.load("checkpoints/step=8.ckpt")
    assert (
        module.threshold,
        checkpoint["state_dict"]["threshold"],
        checkpoint["lightning_reg"]["live_weights"]["threshold"],
    ) == (16, 8, 8)


def test_swa_leaves_training_itself_alone():
    assert_same(fit_recorded([reg.SWA(0.25)])[1], fit_recorded([])[1])


@pytest.mark.parametrize(
    ("lr", "late"), [(None, [0.025] * 4 + [0.0125] * 4), (0.3, [0.3] * 8), ((0.5, 0.1), [0.4, 0.3, 0.2, 0.1] * 2)]
)
def test_swa_rates(lr, late):
    rates = []

    class Scheduled(Toy):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(
                [{"params": self.net[:2].parameters()}, {"params": self.net[2:].parameters(), "lr": 0.01}], 0.1
            )
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

        def on_before_optimizer_step(self, optimizer):
            rates.append([group["lr"] for group in optimizer.param_groups])

    fit([reg.SWA(2, lr)], make=Scheduled)
    assert [first for first, _ in rates] == pytest.approx([0.1] * 4 + [0.05] * 4 + late)
    assert [first / second for first, second in rates] == pytest.approx([10] * 16)


def test_patience_waits_for_swa():
    _, impatient = fit([reg.EarlyStopping(patience=1)], max_epochs=20)
    swa = reg.SWA(15)
    _, waiting = fit([reg.EarlyStopping(patience=1), swa], max_epochs=20)
    assert impatient.current_epoch < 15 < waiting.current_epoch
    assert swa.count > 0


def test_swa_says_when_it_cannot_act():
    with pytest.raises(reg.InputError, match="start at epoch 4, but the last epoch is 3"):
        fit([reg.SWA(4)])
    with pytest.raises(reg.InputError, match="needs the length of the run"):
        fit([reg.SWA()], max_epochs=-1)
    with pytest.raises(reg.InputError, match="would throw the average away"):
        fit([reg.SWA(), reg.EarlyStopping()], max_epochs=8, check_val_every_n_epoch=5)
    with pytest.warns(reg.RegularizationWarning, match="only the last epoch"):
        fit([reg.SWA(3)])
    with pytest.warns(reg.RegularizationWarning, match="averaged nothing"):
        fit([reg.SWA(2), reg.EarlyStopping(stopping_threshold=100)])
