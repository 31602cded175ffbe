import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import lightning_reg as reg
from lightning_reg.models.text_net import TextNet
from lightning_reg.models.transformer import Transformer
from lightning_reg.nn.dropout import find_dropout
from tests.toys import assert_same, fit, save_all


def test_experts_give_the_gated_sum_of_the_top_k():
    layer, x = reg.MixtureOfExperts(8, num_experts=4, top_k=2), torch.randn(3, 5, 8)
    top, chosen = layer.gate(x).topk(2)
    every = torch.stack([expert(x) for expert in layer.experts], dim=2)
    expected = (every.gather(2, chosen[..., None].expand(-1, -1, -1, 8)) * top.softmax(-1)[..., None]).sum(2)
    torch.testing.assert_close(layer(x), expected)
    keep = torch.rand(3, 5) < 0.5
    torch.testing.assert_close(copy.deepcopy(layer)(x, keep), expected * keep[..., None])


def test_compute_follows_k_and_not_the_number_of_experts():
    def operations(experts, k):
        with FlopCounterMode(display=False) as counter:
            reg.MixtureOfExperts(64, num_experts=experts, top_k=k)(torch.randn(100, 64))
        return counter.get_total_flops()

    assert operations(16, 2) == pytest.approx(operations(4, 2), rel=0.02)
    assert operations(16, 2) == pytest.approx(2 * operations(16, 1), rel=0.03)


def test_the_balance_loss_runs_from_one_to_the_number_of_experts():
    torch.manual_seed(0)
    model = nn.Sequential(reg.MixtureOfExperts(8, num_experts=4, top_k=1, balance=0.5))
    model(torch.randn(4000, 8))
    assert reg.balance_loss(model).item() == pytest.approx(0.5, abs=0.02)
    model(100 * torch.ones(10, 8)).sum().backward()
    assert reg.balance_loss(model).item() == pytest.approx(2, abs=0.01)
    assert all(weight.grad is not None for weight in model.parameters())


def test_the_transformer_is_causal_and_has_dropout_at_three_places():
    net, ids = Transformer(20, depth=1).eval(), torch.randint(1, 20, (2, 9))
    torch.testing.assert_close(net(ids)[:, :5], net(ids[:, :5]))
    assert list(find_dropout(net)) == [
        "dropout",
        "blocks.0.attention_dropout",
        "blocks.0.attention_output.1",
        "blocks.0.mixer.3",
    ]


def test_padding_changes_neither_a_language_models_loss_nor_a_text_nets_output():
    ids = torch.randint(1, 20, (2, 9))
    for experts in (0, 4):
        module = reg.LitLanguageModel("transformer", 20, model_args={"depth": 1, "num_experts": experts})
        padded = module.training_step([F.pad(ids[:, :-1], (0, 4)), F.pad(ids[:, 1:], (0, 4), value=-100)])
        torch.testing.assert_close(padded, module.training_step([ids[:, :-1], ids[:, 1:]]))
    net = TextNet(3, [f"token{n}" for n in range(20)]).eval()
    torch.testing.assert_close(net(F.pad(ids, (0, 7))), net(ids))


def test_tied_weights_are_counted_and_decayed_once_and_stay_tied():
    Path("book.txt").write_text("to be or not to be, that is the question\n" * 200)
    data = reg.CorpusDataModule("book.txt", context=8, vocab_size=280)
    arguments = data.model_args | {"width": 16, "depth": 1}
    tied, untied = (
        reg.LitLanguageModel("transformer", data.encoder.vocab_size, model_args=arguments | {"tied": t}, lr=0.02)
        for t in (True, False)
    )
    counts = [reg.capacity.parameter_count(module).value for module in (untied, tied)]
    assert counts[0] - counts[1] == 16 * data.encoder.vocab_size
    _, trainer = fit(
        [reg.EMA(), reg.StochasticDepth(), save_all(every_n_epochs=30)],
        make=lambda: tied,
        data=lambda: data,
        max_epochs=30,
    )
    assert trainer.callback_metrics["val_perplexity"] < 3
    assert sum(weight is tied.model.head.weight for weight in trainer.optimizers[0].param_groups[0]["params"]) == 1
    loaded = reg.LitLanguageModel.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert loaded.model.head.weight is loaded.model.tokens.weight
    assert_same(loaded, tied)


def test_weights_of_different_shapes_cannot_be_tied():
    with pytest.raises(reg.InputError, match="vocabulary × width"):
        reg.tie_weights(nn.Embedding(10, 4), nn.Linear(10, 4))
