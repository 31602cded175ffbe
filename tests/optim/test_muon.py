from functools import partial

import pytest
import torch
from torch import nn

import lightning_reg as reg
from lightning_reg.models.transformer import Transformer
from lightning_reg.optim import hardware
from lightning_reg.optim.groups import hidden_matrices
from lightning_reg.optim.muon import Muon
from tests import toys
from tests.toys import assert_same, fit, save_all


def stepped(make_optimizer, weight, gradients):
    """Return how far the optimizer moves a weight."""
    moving = nn.Parameter(weight.clone())
    optimizer = make_optimizer([moving])
    for moving.grad in gradients:
        optimizer.step()
    return moving.detach() - weight


@pytest.mark.parametrize("native_bf16", [True, False])
@pytest.mark.parametrize("shape", [(12, 40), (40, 12), (8, 5, 3, 3), (8, 5, 3)])
def test_matrices_and_filters_move_as_under_torchs_muon(shape, native_bf16, monkeypatch):
    monkeypatch.setattr(hardware, "has_native_bf16", lambda device: native_bf16)
    weight, *gradients = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    ours = stepped(lambda p: Muon([{"params": p, "orthogonal": True, "weight_decay": 0.5}], 0.1), weight, gradients)
    torchs = partial(torch.optim.Muon, lr=0.1, weight_decay=0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    theirs = stepped(torchs, weight.flatten(1), [gradient.flatten(1) for gradient in gradients])
    assert (ours.flatten(1) - theirs).norm() < 0.02 * theirs.norm()  # torch's iterates in bfloat16


@pytest.mark.parametrize("fused", [None, True])
def test_other_parameters_move_as_under_adamw(fused):
    weight, *gradients = torch.randn(4, 5, 7)
    ours = stepped(lambda p: Muon([{"params": p, "weight_decay": 0.5}], 0.1, fused), weight, gradients)
    torch.testing.assert_close(ours, stepped(partial(torch.optim.AdamW, lr=0.1, weight_decay=0.5), weight, gradients))


@pytest.mark.parametrize("tied", [True, False])
def test_embeddings_and_the_classifier_are_left_to_adamw(tied):
    net = Transformer(11, width=8, depth=1, heads=2, tied=tied)
    matrices = hidden_matrices(net, 11)
    assert {name for name, weight in net.named_parameters() if weight in matrices} == {
        f"blocks.0.{layer}.weight" for layer in ("query_key_value", "attention_output.0", "mixer.0", "mixer.2")
    }


def test_a_classifier_is_found_wherever_it_was_defined():
    net = nn.ModuleDict({"head": nn.Linear(8, 3), "first": nn.Linear(5, 8), "second": nn.Linear(8, 8)})
    groups = reg.LitClassifier(net, 3, optimizer="muon").configure_optimizers()["optimizer"].param_groups
    assert [set(group["params"]) for group in groups if group["orthogonal"]] == [{net.first.weight, net.second.weight}]


def classifier():
    return reg.LitClassifier(toys.net(), 3, optimizer="muon", lr=0.05)


def test_it_trains_and_resumes_exactly_under_every_callback():
    def callbacks():
        return [*map(toys.make_callback, set(toys.CALLBACKS) - {"WeightPenalty"}), reg.WeightPenalty(l2=0.01)]

    unbroken, trainer = fit([*callbacks(), save_all()], make=classifier)
    assert [len(group["params"]) for group in trainer.optimizers[0].param_groups if group["orthogonal"]] == [3]
    assert_same(fit(callbacks(), make=classifier, seed=1, ckpt_path="checkpoints/step=8.ckpt")[0], unbroken)


def test_an_l1_penalty_is_refused():
    with pytest.raises(reg.InputError, match=r"not known for Muon.*regularize\.penalty=null"):
        fit([reg.WeightPenalty(l1=0.01)], make=classifier)
