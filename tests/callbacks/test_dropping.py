import copy
import warnings
from functools import partial

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_reg as reg
from lightning_reg.nn.overrides import Overrides
from lightning_reg.nn.residual_blocks import find_blocks
from lightning_reg.nn.stochastic_depth import DroppedBlock, draw_kept
from tests.toys import Block, L, Toy, assert_same, differ, fit, loaders, variant

FAMILIES = {
    "resnet": ("resnet18", {"channels": (8, 8, 8, 8)}, 8),
    "vit": ("vit_tiny_patch16_224", {"img_size": 32, "depth": 3, "embed_dim": 12}, 3),
    "convnext": ("convnext_atto", {"depths": (1, 1, 2, 1), "dims": (8, 8, 8, 8), "ls_init_value": 1.0}, 5),
    "efficientnet": ("efficientnet_b0", {}, 9),
    "swin": (
        "swin_tiny_patch4_window7_224",
        {"img_size": 32, "depths": (2, 2), "embed_dim": 12, "num_heads": (1, 1), "window_size": 2},
        4,
    ),
}


def family_net(family, rate=0.0):
    name, arguments, _ = FAMILIES[family]
    return timm.create_model(name, num_classes=3, drop_path_rate=rate, **arguments)


def pictures():
    return (torch.utils.data.DataLoader([(torch.randn(3, 32, 32), i % 3) for i in range(8)], 8),)


def fit_net(callbacks, net, **options):
    make = partial(reg.LitClassifier, net, 3, weight_decay=0)
    return fit(callbacks, make=make, data=pictures, limit_val_batches=0, **{"max_epochs": 1} | options)[0]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("built_with", [0.0, 0.3])
def test_timms_blocks_are_found_and_their_compute_is_skipped(family, built_with):
    net = family_net(family, built_with)
    before, blocks, rows = repr(net), find_blocks(net), []
    assert len(blocks) == FAMILIES[family][2]
    next(layer for layer in blocks[-1].children()).register_forward_hook(
        lambda _, inputs, __: rows.append(len(inputs[0]))
    )
    for layer in net.modules():
        if isinstance(layer, reg.DropPath):
            layer.register_forward_hook(lambda *_: pytest.fail("timm's own dropping still ran"))
    fit_net([reg.StochasticDepth(0.5)], net)
    assert rows == [4]
    assert repr(net) == before


@pytest.mark.parametrize("family", ["vit", "convnext", "swin", "efficientnet"])
def test_a_blocks_expected_output_is_its_output_in_evaluation(family):
    torch.manual_seed(0)
    net, inputs = family_net(family).eval(), []
    block = find_blocks(net)[-1]
    hook = block.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    with torch.no_grad():
        net(torch.randn(1, 3, 32, 32))
        hook.remove()
        expected = block(inputs[0])
        DroppedBlock(block, Overrides()).set_rate(0.25)
    block.training = True
    outputs = block(inputs[0].expand(8, *inputs[0].shape[1:]))  # two of the eight are dropped
    assert sum(torch.equal(row, inputs[0][0]) for row in outputs) == 2
    torch.testing.assert_close(outputs.mean(0, keepdim=True), expected)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("downsamples", [False, True])
def test_a_resnet_block_gives_what_timms_masking_gives(layout, downsamples):
    block = family_net("resnet").layer2[0 if downsamples else 1].eval()
    nn.init.ones_(block.bn2.weight)
    x = torch.rand(8, 8, 4, 4).contiguous(memory_format=layout).requires_grad_()
    torch.manual_seed(0)
    mask = torch.zeros(8, 1, 1, 1).index_fill(0, draw_kept(8, 0.5), 2)
    block.drop_path = lambda branch: branch * mask
    expected = block(x)
    block.drop_path = None
    DroppedBlock(block, Overrides()).set_rate(0.5)
    block.training = True
    torch.manual_seed(0)
    outputs = block(x)
    torch.testing.assert_close(outputs, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), [x, block.conv1.weight]) for y in (outputs, expected))
    )
    assert outputs.is_contiguous(memory_format=layout)


def test_at_least_two_samples_stay_and_low_rates_still_drop():
    torch.manual_seed(0)
    assert len(draw_kept(4, 0.99)) == 2
    assert draw_kept(2, 0.99) is None
    assert sum(draw_kept(10, 0.02) is not None for _ in range(2000)) == pytest.approx(400, abs=60)


@pytest.mark.parametrize(
    ("schedule", "rows"),
    [
        ("constant", [12] * 4),
        ("ramp_up", [42, 32, 20, 6]),
        ("ramp_down", [6, 20, 32, 42]),
        (lambda progress: progress > 0.5, [48, 48, 12, 12]),
    ],
)
def test_the_rate_rises_with_depth_and_follows_the_schedule(schedule, rows):
    module, seen = Toy(), {1: [], 2: []}
    for depth, sizes in seen.items():
        module.net[depth].branch.register_forward_hook(lambda _, x, __, sizes=sizes: sizes.append(len(x[0])))
    rate = 0.75 if rows[0] in (12, 48) else 0.99
    fit(
        [reg.StochasticDepth(rate, schedule, ["net.1", "net.2"])],
        make=lambda: module,
        data=partial(loaders, 48),
        limit_val_batches=0,
    )
    assert seen[2] == pytest.approx(rows, abs=2)
    assert seen[1] == pytest.approx([(48 + count) / 2 for count in seen[2]], abs=1)


def test_blocks_are_given_as_modules_a_class_or_patterns():
    by_class, _ = fit([reg.StochasticDepth(0.5, blocks=Block)])
    assert_same(fit([reg.StochasticDepth(0.5, blocks="net.[12]")])[0], by_class)
    L.seed_everything(0, verbose=False)
    module = Toy()
    state = torch.get_rng_state()
    fit([reg.StochasticDepth(0.5, blocks=module.net[1:3])], make=lambda: torch.set_rng_state(state) or module)
    assert_same(module, by_class)


def test_a_block_with_another_per_sample_argument_is_masked():
    class Gated(nn.Module):
        def forward(self, x, gate):
            return x + gate

    block = Gated()
    DroppedBlock(block, Overrides()).set_rate(0.5)
    outputs = block(torch.zeros(8, 1), torch.arange(1.0, 9)[:, None])
    assert sorted((outputs[:, 0] / torch.arange(1, 9)).tolist()) == [0] * 4 + [2] * 4


def test_stochastic_depth_says_when_it_cannot_act():
    with pytest.raises(reg.InputError, match="found no residual block"):
        fit([reg.StochasticDepth()])
    with pytest.raises(reg.InputError, match="each changes the shape"):
        fit([reg.StochasticDepth(0.5, blocks="net.0")])


def test_dropout_follows_its_schedule_and_is_put_back():
    rates = []
    module = Toy()
    module.net[3].register_forward_pre_hook(lambda layer, _: rates.append(layer.p) if layer.training else None)
    fit([reg.DropoutSchedule(0.8, "ramp_up")], make=lambda: module, max_epochs=1)
    assert rates == pytest.approx([0.1, 0.3, 0.5, 0.7])
    assert module.net[3].p == 0.1


def test_dropout_is_inverted():
    seen = []
    module = Toy(dropout=0)
    module.net[3].register_forward_hook(
        lambda layer, x, y: seen.append((y / x[0]).round(decimals=4)) if layer.training else None
    )
    fit([reg.DropoutSchedule(0.5)], make=lambda: module, max_steps=1)
    assert seen[0].unique().tolist() == [0, 2]


@pytest.mark.parametrize("make", [partial(family_net, "resnet"), partial(family_net, "vit")])
def test_dropout_acts_on_timm_models_built_without_it(make):
    outputs = []

    class Twice(L.Callback):
        def on_train_batch_end(self, trainer, module, loss, batch, batch_idx):
            outputs.append(torch.equal(module(batch[0]), module(batch[0])))

    fit_net([Twice()], make())
    fit_net([Twice(), reg.DropoutSchedule(0.5)], make())
    assert outputs == [True, False]


def test_attention_dropout_is_set_and_patterns_choose():
    class Watch(L.Callback):
        def on_train_batch_end(self, trainer, module, *args):
            self.rates = module.attention.dropout, module.net[3].p

    module, watch = Toy(), Watch()
    module.attention = nn.MultiheadAttention(4, 1)
    fit([reg.DropoutSchedule(0.3, exclude="net"), watch], make=lambda: module)
    assert watch.rates == (0.3, 0.1)


def without(kind):
    module = Toy(norm=kind is not nn.BatchNorm1d)
    module.net[3] = nn.Identity()
    return module


def test_dropout_and_ghost_batches_say_when_they_cannot_act():
    with pytest.raises(reg.InputError, match="found no dropout"):
        fit([reg.DropoutSchedule(0.1)], make=partial(without, nn.Dropout))
    with pytest.raises(reg.InputError, match="found no BatchNorm"):
        fit([reg.GhostBatchNorm(4)], make=partial(without, nn.BatchNorm1d))
    with pytest.raises(reg.InputError, match="cannot split batches of 12"):
        fit([reg.GhostBatchNorm(32)])


def test_dropout_ahead_of_batch_norm_is_pointed_out_once():
    def backwards():
        module = Toy()
        module.net.insert(1, nn.Dropout(0.2))
        return module

    for make, expected in ((Toy, 0), (backwards, 1)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit([reg.EMA(), reg.SAM()], make=make)
        assert sum("'net.1' feeds the BatchNorm 'net.2.branch.1'" in str(w.message) for w in caught) == expected
        assert sum(w.category is reg.RegularizationWarning for w in caught) == expected


@pytest.mark.parametrize(("batch_size", "chunks"), [(12, [4, 4, 4]), (10, [4, 4, 2]), (9, [4, 5])])
def test_ghost_batch_norm_is_batch_norm_on_each_chunk(batch_size, chunks):
    module, seen = Toy(), []
    module.net[1].branch[1].register_forward_hook(lambda _, x, y: seen.append((x[0].detach(), y.detach())))
    fit(
        [reg.GhostBatchNorm(4)],
        make=lambda: module,
        data=partial(loaders, batch_size),
        max_steps=1,
        limit_val_batches=0,
    )
    ((x, y),) = seen
    reference = nn.BatchNorm1d(8)
    torch.testing.assert_close(y, torch.cat([reference(chunk) for chunk in x.split(chunks)]))
    torch.testing.assert_close(module.net[1].branch[1].running_var, reference.running_var)


def test_dropout_beside_a_batch_norm_is_not_pointed_out(recwarn):
    class Parallel(Toy):
        def forward(self, x):
            return self.net(x) + self.net(-x)

    fit([reg.EMA()], make=Parallel)
    assert not [warning for warning in recwarn if warning.category is reg.RegularizationWarning]


def test_torchvisions_resnet_blocks_are_found_and_scaled_ahead_of_their_activation():
    net, lowest = torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, num_classes=3), []
    net.layer1[0].register_forward_hook(lambda _, __, y: lowest.append(y.min()))
    net.layer1[0].conv1.register_forward_hook(lambda _, __, y: lowest.append(len(y)))
    fit_net([reg.StochasticDepth(0.99)], net)
    assert lowest == [6, 0]


def test_a_time_first_transformer_layer_drops_samples():
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, dropout=0), torch.randn(5, 4, 8)
    whole = layer(x)
    DroppedBlock(layer, Overrides()).set_rate(0.5)
    outputs = layer(x)
    kept = (outputs != x).flatten(2).any(2).all(0)
    assert kept.sum() == 2
    torch.testing.assert_close(outputs[:, kept], (2 * whole - x)[:, kept])


SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
BART = {"vocab_size": 20, "d_model": 8, "encoder_layers": 2, "decoder_layers": 1, "encoder_attention_heads": 2}
BART |= {"decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
# Each with the settings that hold its rates.
HUGGING_FACE = {
    "bert": (SIZES, ["hidden_dropout_prob", "attention_probs_dropout_prob"]),
    "llama": (SIZES, ["attention_dropout"]),
    "gpt2": ({"vocab_size": 20, "n_embd": 8, "n_layer": 2, "n_head": 2}, ["resid_pdrop", "embd_pdrop", "attn_pdrop"]),
    "bart": (BART, ["dropout", "attention_dropout", "activation_dropout"]),
    "opt": (SIZES | {"ffn_dim": 8, "word_embed_proj_dim": 8}, ["dropout", "attention_dropout"]),
    "falcon": (SIZES, ["hidden_dropout", "attention_dropout"]),
    "deberta-v2": (SIZES, ["hidden_dropout_prob", "attention_probs_dropout_prob"]),
    "t5": ({"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}, ["dropout_rate"]),
}


@pytest.fixture
def _no_draw_for_layerdrop(monkeypatch):
    """In training mode, transformers 5.0 draws a number for LayerDrop even at a rate of 0, and so shifts the masks."""
    rand = torch.rand
    monkeypatch.setattr(torch, "rand", lambda *size, **more: torch.ones(()) if size == ([],) else rand(*size, **more))


def fit_hugging_face(callbacks, kind, rate, training):
    class Encoding(L.LightningModule):
        def __init__(self):
            super().__init__()
            sizes, rates = HUGGING_FACE[kind]
            config = transformers.AutoConfig.for_model(kind, **sizes, **dict.fromkeys(rates, rate))
            self.net = transformers.AutoModel.from_config(config).train(training)

        def training_step(self, ids):
            torch.manual_seed(0)
            more = {"decoder_input_ids": ids} if self.net.config.is_encoder_decoder else {}
            self.seen = self.net(input_ids=ids, attention_mask=ids > 3, use_cache=False, **more).last_hidden_state
            return self.seen[..., 0].mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    ids = torch.arange(48).view(8, 6) % 16 + 4
    return fit(callbacks, make=Encoding, data=lambda: (torch.utils.data.DataLoader(ids, 8),), max_epochs=2)[0]


@pytest.mark.usefixtures("_no_draw_for_layerdrop")
@pytest.mark.parametrize("kind", HUGGING_FACE)
@pytest.mark.parametrize("training", [True, False])
def test_dropout_on_a_hugging_face_net_is_what_its_configuration_would_give(kind, training):
    ours = fit_hugging_face([reg.DropoutSchedule(0.3)], kind, 0.0, training)
    assert_same(ours, fit_hugging_face([], kind, 0.3, True))
    assert {layer.training for layer in ours.net.modules()} == {training}
    assert all(getattr(ours.net.config, name) == 0 for name in HUGGING_FACE[kind][1])


def test_dropout_in_evaluation_mode_does_not_start_a_speech_nets_own_masking():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    convolutions = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [3]}
    config = transformers.Wav2Vec2Config(**sizes, **convolutions, mask_time_prob=0.5)

    class Listening(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = transformers.Wav2Vec2Model(config).eval()

        def training_step(self, clips):
            return self.net(clips).last_hidden_state[..., 0].mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    clips = torch.utils.data.DataLoader(torch.randn(4, 200), 4)
    module, _ = fit([reg.DropoutSchedule(0.3)], make=Listening, data=lambda: (clips,), max_epochs=1)
    assert module.net.masked_spec_embed.grad is None
    assert module.net.feature_projection.projection.weight.grad is not None


@pytest.mark.usefixtures("_no_draw_for_layerdrop")
@pytest.mark.parametrize("kind", HUGGING_FACE)
def test_hugging_faces_layers_are_found_and_dropped_also_in_evaluation_mode(kind):
    dropped = [fit_hugging_face([reg.StochasticDepth(0.5)], kind, 0.0, training) for training in (True, False)]
    assert_same(*dropped)
    assert differ(dropped[0], fit_hugging_face([], kind, 0.0, True))


@pytest.mark.parametrize("how", ["frozen", "in no optimizer", "under no_grad", "nested"])
@pytest.mark.parametrize(
    "make_callback", [partial(reg.StochasticDepth, 0.5, blocks=Block), partial(reg.DropoutSchedule, 0.5)]
)
def test_a_teacher_is_spared(how, make_callback):
    class Distilling(Toy):
        def __init__(self):
            super().__init__(norm=False, dropout=0)
            teacher = (
                copy.deepcopy(self.net)
                .train(how == "frozen")
                .requires_grad_(how in ("in no optimizer", "under no_grad"))
            )
            self.teacher = nn.ModuleDict({"net": teacher, "head": nn.Linear(3, 3)}) if how == "nested" else teacher
            self.repeats = set()

        def training_step(self, batch, batch_idx):
            teacher = self.teacher["net"] if how == "nested" else self.teacher
            with torch.set_grad_enabled(how != "under no_grad"):
                self.repeats.add(("teacher", torch.equal(teacher(batch[0]), teacher(batch[0]))))
            self.repeats.add(("student", torch.equal(self(batch[0]), self(batch[0]))))
            return super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            return torch.optim.Adam((self.net if how == "in no optimizer" else self).parameters())

    assert fit([make_callback()], make=Distilling)[0].repeats == {("teacher", True), ("student", False)}


def test_a_frozen_net_drops_only_when_it_is_named_or_unfrozen():
    class Probing(Toy):
        def __init__(self):
            super().__init__(norm=False, dropout=0)
            self.net.requires_grad_(False)
            self.head, self.rates = nn.Sequential(nn.Dropout(0), nn.Linear(3, 3)), []

        def on_train_epoch_start(self):
            self.net.requires_grad_(self.current_epoch > 0)

        def forward(self, x):
            self.rates += [self.net[3].p] * self.training
            return self.head(self.net(x))

    assert fit([reg.DropoutSchedule(0.5)], make=Probing, max_epochs=2)[0].rates == [0] * 4 + [0.5] * 4
    assert fit([reg.DropoutSchedule(0.5, include="net")], make=Probing, max_epochs=1)[0].rates == [0.5] * 4
    with pytest.raises(reg.InputError, match="no dropout to set in a net that trains"):
        fit([reg.DropoutSchedule(0.5, exclude="head")], make=Probing)


@pytest.mark.parametrize(
    "make_callback", [partial(reg.StochasticDepth, 0.5, blocks=Block), partial(reg.DropoutSchedule, 0.5)]
)
def test_layers_that_never_run_are_refused(make_callback):
    with pytest.raises(reg.InputError, match=r"`training_step` (does not run|runs none)"):
        fit([make_callback()], make=variant(forward=lambda self, x: self.net[4](self.net[0](x))))


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_changes_nothing(reentrant):
    def forward(self, x):
        return checkpoint(self.net[1:], self.net[0](x), use_reentrant=reentrant)

    def trained(make):
        stack = [reg.StochasticDepth(0.5, blocks=Block), reg.DropoutSchedule(0.5)]
        return fit(stack, make=lambda: make(norm=False).eval(), limit_val_batches=0)[0]

    assert_same(trained(variant(forward=forward)), trained(Toy), rtol=0, atol=1e-5)
