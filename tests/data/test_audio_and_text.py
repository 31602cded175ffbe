from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import lightning_reg as reg
from lightning_reg import augment
from lightning_reg.data.audio.decode import read_clip
from lightning_reg.data.audio.encoder import AudioEncoder
from tests.commands import audio_folder, text_file, tone
from tests.data.batches import everything, same


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels"),
    [
        ("a.wav", 44100, "PCM_24", 2),
        ("a.wav", 8000, "PCM_U8", 1),
        ("a.flac", 22050, None, 1),
        ("a.ogg", 48000, None, 2),
        ("a.mp3", 44100, None, 1),
    ],
)
def test_any_format_rate_depth_and_channels_give_the_same_clip(name, rate, subtype, channels):
    soundfile.write(name, np.tile(tone(440, 0.5, rate)[:, None], channels), rate, subtype)
    clip = read_clip(name, 8000)
    assert len(clip) == 4000
    assert np.corrcoef(clip, tone(440, 0.5))[0, 1] > 0.99


def test_real_files(real_data):
    for file in (real_data / "formats/wav").glob("*.wav"):
        assert np.abs(read_clip(file, soundfile.info(file).samplerate)).max() <= 1


def test_a_tone_lands_in_its_mel_band_and_padding_is_zero():
    encoder = AudioEncoder(8000, 4000, [0.0] * 40, 1.0)
    levels, frames = encoder.spectrograms(*encoder.pad([tone(1000, 0.25)]))
    mel = 2595 * np.log10(1 + np.array([1000, 4000]) / 700)
    assert (frames.item(), levels[0, :, 10].argmax().item()) == (26, round(41 * mel[0] / mel[1]) - 1)
    assert not levels[0, :, 26:].any()


def test_clips_are_augmented_in_training_alone_and_speakers_stay_apart():
    audio_folder("clips")
    transform = [augment.SpecAugment(), augment.TimeStretch(), augment.PitchShift(), augment.AddNoise()]
    options = {"group": r"^(\w)_", "num_workers": 0}
    plain, data, streamed = (
        reg.AudioDataModule("clips", **options, **o)
        for o in ({}, {"transform": transform}, {"transform": transform, "cache_gb": 0})
    )
    same(data.val_dataloader(), plain.val_dataloader())
    same(data.train_dataloader(), streamed.train_dataloader())
    assert not torch.equal(*(everything(each.train_dataloader())[0] for each in (plain, data)))
    speakers = [{Path(data._source[0][row]).name[0] for row in data.splits[name]} for name in ("train", "val", "test")]
    assert sum(map(len, speakers)) == 4


def test_bad_clips_are_named():
    audio_folder("clips")
    Path("clips/low/a_0.wav").write_bytes(b"RIFF")
    with pytest.raises(reg.InputError, match=r"clips/low/a_0\.wav"):
        reg.AudioDataModule("clips").setup()
    soundfile.write("long.wav", np.zeros(3601), 1)
    with pytest.raises(reg.InputError, match="limit of 3600 seconds"):
        read_clip("long.wav", 8000)
    with pytest.raises(reg.InputError, match="RandAugment does not apply"):
        reg.AudioDataModule(audio_folder("more"), transform=augment.RandAugment()).setup()


def test_datasets_of_waveforms_and_of_texts():
    waves = reg.AudioDataModule(Pairs([(torch.tensor(tone(300 + n)), n % 2) for n in range(20)]), sample_rate=8000)
    assert everything(waves.val_dataloader())[0].shape == (2, 1, 40, 31)
    texts = reg.TextDataModule(Pairs([(f"text number {n}", "ab"[n % 2]) for n in range(40)]))
    assert (texts.classes, everything(texts.val_dataloader())[0].shape) == (["a", "b"], (4, 8))


class Pairs(list, torch.utils.data.Dataset):
    pass


def test_the_tokenizer_knows_only_the_training_split():
    Path("test.csv").write_text("text,label\n" + "zebra zebra,=poor\n" * 5)
    data = reg.TextDataModule(text_file("t.csv"), test_path="test.csv")
    vocabulary = data.encoder.tokenizer.get_vocab()
    assert "▁film" in vocabulary
    assert not any("z" in token for token in vocabulary)
    assert data.encoder == reg.TextDataModule("t.csv", test_path="test.csv").encoder


def test_texts_keep_their_labels_and_only_training_rows_are_rewritten():
    class Shouting:
        def prepare(self, texts):
            self.prepared = list(texts)

        def __call__(self, texts):
            return [f"story {text}" for text in texts]

    step = Shouting()
    data = reg.TextDataModule(text_file("t.csv"), transform=[augment.SpanMasking(0.3), step], batch_size=16)
    shown = {
        split: [(t, y) for x, ys in data.loader(split) for t, y in zip(data.encoder.display(x), ys, strict=True)]
        for split in ("train", "val")
    }
    assert len(step.prepared) == len(shown["train"]) == len(data.splits["train"])
    assert all(
        text.endswith((["good", "bad"][y], "[MASK]")) and text.startswith(("story", "[MASK]"))
        for text, y in shown["train"]
    )
    assert any("[MASK]" in text for text, _ in shown["train"])
    assert [text for text, _ in shown["val"]] == data._texts("val")


def test_a_corpus_predicts_every_token_once_and_ends_with_its_held_out_parts():
    text = "".join(f"line {number} of the café\n" for number in range(300))
    Path("book.txt").write_text(text, encoding="utf-8")
    data = reg.CorpusDataModule("book.txt", context=16, vocab_size=300)
    x, y = everything(data.test_dataloader())
    assert torch.equal(x[:-1, 1:], y[:-1, :-1])
    decoded = data.encoder.tokenizer.decode([x[0, 0].item(), *y[y != -100].tolist()])
    assert decoded == text[round(0.85 * len(text)) :]
