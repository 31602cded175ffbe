import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_reg import augment
from lightning_reg.augment import fourier
from tests.commands import tone


def tones(count=2, hertz=440):
    return torch.tensor(tone(hertz, 1, 16000), dtype=torch.float32).repeat(count, 1)


def peaks(x):
    return torch.fft.rfft(x).abs().argmax(dim=1) * 16000 / x.shape[1]


@pytest.mark.parametrize(("semitones", "hertz"), [(12, 880), (-12, 220), (3, 523)])
def test_a_shifted_tone_has_the_new_pitch_and_the_same_length(semitones, hertz):
    shifted = augment.PitchShift((semitones, semitones))(tones())
    assert shifted.shape == (2, 16000)
    assert peaks(shifted).tolist() == pytest.approx([hertz] * 2, abs=2)
    assert shifted.std() == pytest.approx(tones().std(), rel=0.25)


def test_what_is_shifted_past_nyquist_does_not_fold_back():
    assert augment.PitchShift((12, 12))(tones(hertz=6000)).std() < 0.02


@pytest.mark.parametrize("rate", [0.5, 1.25])
def test_a_stretched_tone_has_the_new_length_and_the_same_pitch(rate):
    stretched, lengths = augment.TimeStretch((rate, rate))(tones(), [16000, 8000])
    assert lengths.tolist() == [16000 / rate, 8000 / rate]
    assert peaks(stretched).tolist() == pytest.approx([440] * 2, abs=2)
    assert not stretched[1, lengths[1] :].any()


def test_a_rate_of_one_changes_nothing():
    x = torch.randn(2, 3000)
    torch.testing.assert_close(augment.TimeStretch((1, 1))(x), x, rtol=0, atol=1e-3)


def test_noise_meets_its_ratio_within_the_true_length():
    x = tones()
    x[1, 5000:] = 0
    noise = augment.AddNoise(12)(x, [16000, 5000]) - x
    assert (20 * torch.log10(x.norm(dim=1) / noise.norm(dim=1))).tolist() == pytest.approx([12, 12], abs=1e-3)
    assert not noise[1, 5000:].any()


@pytest.mark.parametrize("kind", [augment.PitchShift, augment.TimeStretch, augment.AddNoise])
def test_draws_are_per_sample_and_the_input_is_untouched(kind):
    x = tones(40)[:, :2000].clone()
    out = kind(p=0.5)(x)[:, :1500]
    assert 10 < len(out.unique(dim=0)) < 32
    assert torch.equal(x, tones(40)[:, :2000])
    assert torch.equal(kind(p=0)(x), x)
    with pytest.raises(ValueError, match=r"N×T.*x\[None\]"):
        kind()(x[0])


@given(st.lists(st.integers(0, 60), min_size=1, max_size=5), st.integers(0, 20), st.integers(0, 99))
def test_spec_augment_leaves_padding_alone_and_is_the_same_on_any_device(lengths, warp, seed):
    x = torch.rand(len(lengths), 20, 60) + 1
    results = []
    for batch in (x, x.clone().requires_grad_()):  # a gradient takes the path that other devices take
        torch.manual_seed(seed)
        results.append(augment.SpecAugment(time_warp=warp, time_share=0.5)(batch, lengths))
    assert torch.equal(*results)
    assert results[0].isfinite().all()
    assert all(torch.equal(out[:, n:], own[:, n:]) for out, own, n in zip(results[0], x, lengths, strict=True))


def test_masks_have_the_published_widths_inside_each_length():
    x = torch.ones(3000, 20, 100)
    spans = augment.SpecAugment(0, 0, 1, 40, time_share=0.2)(x, [50] * 3000)[:, 0] == 0
    assert np.bincount(spans.sum(dim=1)) / 3000 == pytest.approx([1 / 11] * 11, abs=0.02)
    assert spans.any(dim=0).tolist() == [True] * 50 + [False] * 50
    bands = augment.SpecAugment(1, 4, 0)(x)[:, :, 0] == 0
    assert np.bincount(bands.sum(dim=1)) / 3000 == pytest.approx([1 / 5] * 5, abs=0.03)


def test_a_time_warp_keeps_the_order_and_the_ends():
    ramp = torch.arange(50.0).expand(200, 2, 50)
    warped = augment.SpecAugment(0, 0, 0, time_warp=5)(ramp)
    assert (warped.diff(dim=2) >= 0).all()
    torch.testing.assert_close(warped[..., [0, -1]], ramp[..., [0, -1]])
    assert 4 < (warped - ramp).abs().max() <= 5


def test_the_equalizer_adds_one_smooth_curve_to_each_clip():
    curves = augment.RandomEqualizer(0.5, knots=2)(torch.zeros(2000, 9, 4), [3] * 2000)
    assert torch.equal(curves[..., 0], curves[..., 2])
    assert not curves[..., 3].any()
    assert curves[:, 0, 0].std() == pytest.approx(0.5, abs=0.03)
    torch.testing.assert_close(curves[:, 4, 0], (curves[:, 0, 0] + curves[:, 8, 0]) / 2)


@pytest.mark.parametrize(("size", "samples"), [(512, 4000), (101, 777), (16, 5)])
def test_the_fourier_transforms_are_torchs(size, samples):
    waves, window, hop = torch.randn(3, samples), torch.hann_window(size), size // 4
    spectra = fourier.short_time_spectra(waves, window, hop)
    expected = torch.stft(waves, size, hop, window=window, pad_mode="constant", return_complex=True)
    torch.testing.assert_close(spectra, expected.mT)
    assert spectra.shape[1] == fourier.frame_count(samples, size, hop)
    changed = spectra * torch.rand(spectra.shape)
    expected = torch.istft(changed.mT, size, hop, window=window, length=samples)
    torch.testing.assert_close(fourier.overlap_add(changed, window, hop, samples), expected)
