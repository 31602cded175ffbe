"""Stochastic depth against timm's own, in every family that takes `drop_path_rate`."""

import inspect
from importlib import import_module

import pytest
import timm
import torch
from timm.layers import DropPath
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_reg.nn import stochastic_depth
from lightning_reg.nn.overrides import Overrides
from lightning_reg.nn.residual_blocks import find_blocks, slots_of
from lightning_reg.nn.stochastic_depth import DroppedBlock

# The smallest model with each kind of block. A family that is missing here joins with its first model.
SMALLEST = """
beit_base_patch16_224 test_byobnet mobileone_s1 repvgg_a0 cait_xxs24_224 coat_tiny convit_tiny test_convnext
cpubone_nano crossvit_tiny_240 csatv2 cs3darknet_focus_s cspresnext50 cs3edgenet_x cspnext_tiny davit_tiny
deepseek_vit_412m edgenext_xx_small efficientformer_l1 efficientformerv2_s0 test_efficientnet mobilenetv1_100
tf_efficientnetv2_b1 efficientnet_cc_b0_4e efficientvim_m1 emo_1m vit_tiny_patch16_dinov3_qkvb fasternet_t0 fastvit_t8
fastvit_mci0 focalnet_tiny_srf gcvit_xxtiny gemma4_vit_167m hgnetv2_b0 hiera_tiny_224 sam2_hiera_tiny iformer_t
inception_next_atto levit_128s lowformer_b0 test_mambaout test_coatnet test_maxvit coatnext_nano_rw_224
maxvit_tiny_pm_256 poolformerv2_s12 gmlp_ti16_224 gmixer_12_224 resmlp_12_224 mobilenetv3_small_050 lcnet_035
mobilenetv4_conv_small_035 mobilenetv4_hybrid_medium_075 mobilenetv5_base mobilevit_xxs mobilevitv2_050 mvitv2_tiny
naflexvit_base_patch16_parfac_gap nest_tiny nextvit_small test_nfnet pit_ti_224 pvt_v2_b0 qwen3_vit_88m rdnet_tiny
regnetx_002 regnetv_040 test_resnet resnetv2_18 resnetv2_50 rexnet_100 sequencer2d_s starnet_s050 swiftformer_xs
swin_tiny_patch4_window7_224 swinv2_tiny_window16_256 swinv2_cr_tiny_224 tiny_vit_5m_224 tnt_s_legacy_patch16_224
tresnet_m twins_svt_small visformer_tiny test_vit vit_dpwee_patch16_reg1_gap_256 vit_pwee_patch16_reg1_gap_256
vit_small_patch16_18x2_224 vit_base_patch16_rpn_224 test_vit_relpos vit_relpos_small_patch16_rpn_224
samvit_base_patch16_224 volo_d1_224 ese_vovnet19b_slim_dw xception41p xception41 xcit_nano_12_p8_224
"""


def models():
    for family in timm.list_modules():
        if "drop_path_rate" in inspect.getsource(import_module(f"timm.models.{family}")):
            names = timm.list_models(module=family)
            yield from [name for name in names if name in SMALLEST.split()] or names[:1]


def on_meta(name, **options):
    # In timm 1.0.22 a RegNet computes its widths with tensors, which have no values there.
    with torch.device("cpu" if name.startswith("regnet") else "meta"):
        return timm.create_model(name, num_classes=3, drop_path_rate=0.5, **options)


def with_timms_slots(name):
    """Return the net without dropping, and for each block the slots in which timm would drop."""
    options = {"depth": 3}
    try:
        theirs = on_meta(name, **options)
    except (TypeError, ValueError, AssertionError):
        theirs = on_meta(name, **(options := {}))
    slots = {
        block: found
        for block, layer in theirs.named_modules()
        if (found := [key for key, child in layer._modules.items() if isinstance(child, DropPath)])
        and getattr(layer, "has_skip", True)  # or it never calls its slot
    }
    return timm.create_model(name, num_classes=3, drop_path_rate=0.0, **options).eval(), slots


class DropTheFirst(torch.nn.Module):
    def forward(self, branch):
        return torch.cat([torch.zeros_like(part) if place == 0 else part for place, part in enumerate(branch.chunk(3))])


def first_sample(block, call):
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, call)
    return [each.detach().chunk(3)[0] for each in tree_leaves(block(*args, **kwargs)) if torch.is_tensor(each)]


@pytest.mark.parametrize("name", list(models()))
def test_a_dropped_sample_gets_what_timm_gives_it(name, monkeypatch):
    torch.manual_seed(0)
    net, theirs = with_timms_slots(name)
    names = {layer: key for key, layer in net.named_modules()}
    ours = {names[block]: slots_of(block) for block in find_blocks(net)}
    assert {block: sorted(ours.get(block, ())) for block in theirs} == {b: sorted(s) for b, s in theirs.items()}

    calls, size = {}, net.pretrained_cfg["input_size"]
    size = size if net.pretrained_cfg.get("fixed_input_size") or name.startswith(("deepseek", "csat")) else (3, 64, 64)
    with torch.no_grad(), Overrides() as overrides:
        for weight in net.parameters():  # so that no layer starts as the identity
            weight.add_(0.05 * (weight.ndim == 1))
        for key in ours:

            def note(_, args, kwargs, key=key):
                calls.setdefault(key, tree_map_only(torch.Tensor, torch.clone, (args, kwargs)))

            overrides.callback(net.get_submodule(key).register_forward_pre_hook(note, with_kwargs=True).remove)
        net(torch.randn(3, *size))

    monkeypatch.setattr(stochastic_depth, "draw_kept", lambda count, rate: torch.arange(count // 3, count))
    tried = set()
    for key, call in calls.items():
        block = net.get_submodule(key)
        if (build := (repr(block), key in theirs)) in tried:
            continue
        tried.add(build)
        with Overrides() as overrides:
            for slot in ours[key]:
                overrides.set(block, slot, DropTheFirst())
            expected = first_sample(block, call)
        # timm's rate starts at 0, and ours above it. A Sequential is only the branch.
        if key not in theirs and not isinstance(block, torch.nn.Sequential):
            assert expected[0].std() > 0, key
        with Overrides() as overrides:
            dropped = DroppedBlock(block, overrides)
            dropped.set_rate(0.3)
            dropped.is_woken = True
            torch.testing.assert_close(first_sample(block, call), expected, atol=1e-4, rtol=1e-4, msg=key)
    assert tried or not theirs
