"""Decoding keeps what tells the classes apart, or says why it cannot."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import soundfile
import soxr
import torch
from PIL import Image

import lightning_reg as reg
from lightning_reg.data.audio.decode import read_clip
from lightning_reg.data.text import corpus
from tests.commands import tone
from tests.data.batches import everything

SQUARE = np.pad(np.ones((4, 4)), 2)


def folder(save, suffix, count=40):
    for number in range(count):
        Path("data", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        save(f"data/{'ab'[number % 2]}/{number}.{suffix}", number)
    return "data"


def scan(number, low, scale):
    return low + scale * (np.random.default_rng(number).uniform(0, 20, (8, 8)) + 100 * SQUARE * (number % 2))


def flawed(pixels, value, rows):
    pixels[:rows, :rows] = value
    return pixels


def grey(make):
    return lambda path, number: Image.fromarray(make(number)).save(path)


def white_on_nothing(number):
    alpha = (2 * scan(number, 0, 1)).astype("u1")
    return np.dstack([np.full((8, 8, 3), 255, np.uint8), alpha])


SCANS = {
    "16 bits, dark": (grey(lambda n: scan(n, 30, 1).astype("u2")), "png"),
    "16 bits, on a pedestal": (grey(lambda n: scan(n, 30_730, 1).astype("u2")), "tif"),
    "a hot pixel": (grey(lambda n: flawed(scan(n, 1030, 1), 65_535, 1).astype("u2")), "png"),
    "a corner without data": (grey(lambda n: flawed(scan(n, 5, 0.01), -9999, 2).astype("f4")), "tif"),
    "a corner of NaN": (grey(lambda n: flawed(scan(n, 0, 0.001), np.nan, 2).astype("f4")), "tif"),
    "tiny floats": (grey(lambda n: scan(n, 0, 1e-6).astype("f4")), "tif"),
    "signed": (grey(lambda n: scan(n, -1000, 1).astype("i4")), "tif"),
    "16-bit colour": (lambda path, n: cv2.imwrite(path, np.dstack([scan(n, 1030, 1)] * 3).astype("u2")), "png"),
    "16-bit colour TIFF": (lambda path, n: cv2.imwrite(path, np.dstack([scan(n, 1030, 1)] * 3).astype("u2")), "tif"),
    "16-bit PPM": (lambda path, n: cv2.imwrite(path, np.dstack([scan(n, 1030, 1)] * 3).astype("u2")), "ppm"),
    "float colour": (lambda path, n: cv2.imwrite(path, np.dstack([scan(n, 3, 0.01)] * 3).astype("f4")), "tif"),
    "doubles": (lambda path, n: cv2.imwrite(path, scan(n, 3, 0.01)), "tif"),
    "white on nothing": (grey(white_on_nothing), "png"),
}


def assert_the_square_shows(data):
    x, y = everything(data.val_dataloader())
    levels = data.encoder.display(x)[:, 2:6, 2:6].mean(axis=(1, 2, 3))
    assert levels[y == 1].min() - levels[y == 0].max() > 50


@pytest.mark.parametrize("kind", SCANS)
def test_images_keep_their_signal_and_prediction_reads_them_as_training_did(kind):
    data = reg.ImageDataModule(folder(*SCANS[kind]))
    assert_the_square_shows(data)
    stored = type(data.encoder).from_stored(data.state_dict()["encoder"])
    files = [data._source[0].files[row] for row in data.splits["val"]]
    torch.testing.assert_close(next(stored.batches(files, 64))[1], everything(data.val_dataloader())[0])


@pytest.mark.parametrize("convert", [lambda x: x.astype("u2"), lambda x: torch.tensor(x[None] / 1e6)])
def test_a_dataset_keeps_its_signal(convert):
    assert_the_square_shows(
        reg.ImageDataModule(torch.utils.data.Subset([(convert(scan(n, 1030, 1)), n % 2) for n in range(40)], range(40)))
    )


def test_the_range_comes_from_the_training_split_alone():
    folder(SCANS["16 bits, dark"][0], "png")
    Path("data").rename("test")
    data = reg.ImageDataModule(folder(SCANS["16 bits, on a pedestal"][0], "png"), test_path="test")
    assert data.encoder.ranges == [pytest.approx([30_730, 30_849], abs=1)]


def test_new_images_outside_the_range_of_training_are_pointed_out():
    encoder = reg.ImageDataModule(folder(*SCANS["16 bits, dark"])).encoder
    with pytest.warns(UserWarning, match="become one grey level"):
        next(encoder.batches([scan(1, 9000, 1).astype("u2")], 1))


def test_transparency_is_laid_on_a_grey_that_hides_no_shape():
    def icon(number):
        return np.dstack([np.full((8, 8, 3), [255, 128, 0][number % 3]), 255 * SQUARE]).astype("u1")

    encoder = reg.ImageDataModule(folder(grey(icon), "png")).encoder
    assert encoder.background == 192
    with pytest.warns(UserWarning, match="Some images vanish"):
        next(encoder.batches([Image.fromarray(np.dstack([np.full((8, 8, 3), 192), 255 * SQUARE]).astype("u1"))], 1))


def test_an_offset_does_not_drown_a_faint_sound():
    np.testing.assert_allclose(read_clip(0.5 + tone(500) / 500, 8000), 2 * tone(500), atol=1e-3)


def test_photographs_in_16_bits_give_what_their_bytes_give():
    pixels = np.random.default_rng(0).integers(0, 256, (40, 8, 8), np.uint8)
    deep = everything(reg.ImageDataModule(folder(grey(lambda n: pixels[n] * np.uint16(257)), "png")).val_dataloader())
    torch.testing.assert_close(
        deep, everything(reg.ImageDataModule(folder(grey(pixels.__getitem__), "png")).val_dataloader())
    )


def bands(number, count):
    return np.random.default_rng(number).integers(0, 200, (8, 8, count), np.uint8)


def stack(path, number):
    first, *others = (Image.fromarray(band) for band in bands(number, 3).transpose(2, 0, 1))
    first.save(path, save_all=True, append_images=others)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (stack, "stack of 3 pages"),
        (lambda path, n: Image.frombytes("RGBX", (8, 8), bands(n, 4).tobytes()).save(path), "has 4 bands"),
        (grey(lambda n: bands(n, 4)), "last band is data"),
    ],
)
def test_bands_that_would_be_dropped_are_refused(save, message):
    with pytest.raises(reg.InputError, match=message):
        reg.ImageDataModule(folder(save, "tif")).setup()


def test_the_frames_of_animations_are_named_as_left_out():
    data = reg.ImageDataModule(folder(stack, "gif"))
    data.setup()
    assert "all frames but the first" in data.notes[0]


@pytest.mark.parametrize("seconds", [0.3, 61])
def test_channels_of_opposite_polarity_do_not_cancel(seconds):
    wave = tone(440, seconds)
    soundfile.write("a.wav", np.stack([wave, -wave], axis=1), 8000, "FLOAT")
    np.testing.assert_allclose(read_clip("a.wav", 8000)[:2000], 2 * wave[:2000], atol=1e-3)
    assert not read_clip("a.wav", 8000, mends=False)[:2000].any()


@pytest.mark.parametrize("rate", [16_000, 44_100])
def test_a_stretch_of_a_long_clip_is_that_of_the_whole(rate):
    wave = np.random.default_rng(0).normal(0, 0.1, 62 * rate).astype("f4")
    soundfile.write("a.wav", wave, rate, "FLOAT")
    whole, clip = wave if rate == 16_000 else soxr.resample(wave, rate, 16_000), read_clip("a.wav", 16_000)
    assert (len(clip), isinstance(clip, np.ndarray)) == (len(whole), False)
    for start in (0, 500_001, len(whole) - 9000):
        np.testing.assert_allclose(clip[start : start + 9000], whole[start:][:9000] / np.abs(whole).max(), atol=1e-4)


@pytest.mark.parametrize(("hertz", "rate"), [(12_000, 48_000), (500, 16_000)])
def test_the_rate_keeps_the_sound(hertz, rate):
    clips = folder(lambda path, n: soundfile.write(path, tone(hertz * (1 + n % 2 / 2) + n, 0.2, 48_000), 48_000), "wav")
    data = reg.AudioDataModule(clips)
    assert data.encoder.sample_rate == rate
    assert any("above 8 kHz is left out" in note for note in data.notes) == (rate == 16_000)


def test_what_mixing_and_cutting_lose_is_named():
    clips = folder(lambda path, n: soundfile.write(path, np.outer(tone(300 + n), np.eye(2)[n % 2]), 8000), "wav")
    data = reg.AudioDataModule(clips, duration=0.1)
    data.setup()
    assert ["channels of 100%" in data.notes[0], "100% of the clips are longer" in data.notes[1]] == [True, True]


def test_a_corpus_on_one_line_is_cut_where_its_tokens_are():
    words = np.random.default_rng(0).choice(
        ["It's", "a", "long  day,", "naïve", "漢字。", "3.14", "[MASK]", "\t"], 9000
    )
    text = " ".join(words)
    Path("book.txt").write_text(text, encoding="utf-8")
    pieces = list(corpus._pieces(text))
    assert max(map(len, pieces)) <= 1000
    whole = corpus.CorpusEncoder(reg.CorpusDataModule("book.txt").encoder.tokenizer_json, 10**6)
    assert np.concatenate(whole.ids(pieces)).tolist() == whole.ids([text])[0].tolist()
