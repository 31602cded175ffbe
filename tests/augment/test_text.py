from pathlib import Path

import pytest
import torch

from lightning_reg import InputError, augment
from lightning_reg.augment import back_translation


@pytest.mark.parametrize("kind", [augment.RandomMasking, augment.SpanMasking])
def test_masking_covers_its_share_and_never_touches_special_tokens(kind):
    ids = torch.randint(5, 99, (500, 60))
    ids[:, 0], ids[:, 40], ids[:, 41:] = 3, 4, 0
    masked = kind(0.2, mask_id=1, special_ids=(0, 3, 4))(ids)
    changed = masked != ids
    assert not changed[:, [0, *range(40, 60)]].any()
    assert changed[:, 1:40].float().mean() == pytest.approx(0.2, abs=0.015)
    assert masked[changed].unique().tolist() == [1]


def test_spans_have_their_mean_length():
    masked = augment.SpanMasking(0.2, 4, mask_id=1)(torch.full((50, 2000), 7)) == 1
    assert masked.sum() / (masked[:, 1:] & ~masked[:, :-1]).sum() == pytest.approx(4, abs=0.2)


def test_synonyms_from_a_mapping_or_a_file():
    Path("synonyms.csv").write_text("big, large\nquick;fast\n")
    for synonyms in ({"big": ["large"], "quick": ["fast"]}, "synonyms.csv"):
        texts = augment.SynonymReplacement(0.5, synonyms)(["Big, quick bigwig!"] * 100)
        assert set(texts) == {f"{a}, {b} bigwig!" for a in ("Big", "Large") for b in ("quick", "fast")}
    with pytest.raises(InputError, match="neither a file nor"):
        augment.SynonymReplacement(synonyms="absent")


def test_wordnet_gives_the_commonest_sense():
    Path("dict").mkdir()
    for part in ("verb", "adj", "adv"):
        Path(f"dict/index.{part}").touch()
        Path(f"dict/data.{part}").touch()
    rare = "00000000 06 n 02 shop 0 workshop 0 000 | a place of craft\n"
    Path("dict/data.noun").write_text(f"{rare}{len(rare):08} 06 n 02 shop 0 retail_store 0 000 | a place of sale\n")
    Path("dict/index.noun").write_text(f"  1 licence\nshop n 2 1 @ 2 1 {len(rare):08} 00000000\n")
    assert set(augment.SynonymReplacement(0.5, "dict")(["a shop"] * 50)) == {"a shop", "a retail store"}


def test_back_translation_translates_each_text_once_across_runs(monkeypatch):
    asked = []

    def translator(name, argument):
        return lambda prompt, texts: asked.extend(texts) or [f"{text}>{prompt}" for text in texts]

    monkeypatch.setattr(back_translation, "_Translator", translator)
    for _ in range(2):
        transform = augment.BackTranslation("net", prompt="de", back_prompt="en", cache="cache")
        assert set(transform(["a", "b\né"] * 30)) == {"a", "a>de>en", "b\né", "b\né>de>en"}
    assert asked == ["a", "b\né", "a>de", "b\né>de"]


@pytest.mark.hub
def test_back_translation_through_a_real_model():
    prompts = {"prompt": "translate English to German: ", "back_prompt": "translate German to English: "}
    (text,) = augment.BackTranslation("google/flan-t5-small", p=1, cache="cache", **prompts)(
        ["The house is very beautiful."]
    )
    assert "house" in text.lower()
