import pytest
import torch
from torchvision.transforms import v2

from lightning_reg import augment as A

pytestmark = pytest.mark.usefixtures("backend")


def numbered(count, *shape):
    """Samples that are filled with their own number, which is their label too."""
    labels = torch.arange(count)
    return labels.float().view(-1, *[1] * len(shape)).expand(count, *shape).contiguous(), labels


def assert_labels_describe(x, y):
    means = x.reshape(len(x), -1).double().mean(dim=1)
    torch.testing.assert_close(means, y.double() @ torch.arange(y.shape[1]).double(), atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(y.sum(dim=1), torch.ones(len(y)))


@pytest.mark.parametrize("shape", [(), (5,), (2, 7), (3, 5, 6), (2, 3, 4, 5), (1, 2, 2, 2, 2)])
@pytest.mark.parametrize("count", [1, 2, 7])
def test_mixup_takes_any_rank_and_size(shape, count):
    x, y = numbered(count, *shape)
    mixed, soft = A.MixUp(num_classes=count)(x, y)
    assert mixed.shape == x.shape
    assert_labels_describe(mixed, soft)
    assert torch.equal(x, numbered(count, *shape)[0])


@pytest.mark.parametrize("shape", [(2, 450), (3, 9, 13), (2, 5, 6, 7), (1, 4, 4, 4, 4)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_cutmix_pastes_a_box_in_place_and_weighs_by_its_true_area(shape, channels_last):
    x = torch.rand(12, *shape)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    mixed, soft = A.CutMix(num_classes=12)(x, torch.arange(12))
    assert soft.diag().min() < 1
    for row in range(12):
        pasted = mixed[row] != x[row]
        assert 1 - pasted.float().mean() == pytest.approx(soft[row, row].item(), abs=1e-6)
        if pasted.any():
            partner = soft[row].index_fill(0, torch.tensor(row), 0).argmax()
            box = tuple(slice(axis.min(), axis.max() + 1) for axis in pasted.nonzero().T[1:])
            assert torch.equal(mixed[row][:, *box], x[partner][:, *box])


def test_mixup_weights_are_beta(assert_same_distribution):
    labels = torch.arange(3000)
    _, soft = A.MixUp(alpha=0.4, num_classes=3000)(torch.zeros(3000, 1), labels)
    assert_same_distribution(soft.diag(), torch.distributions.Beta(0.4, 0.4).sample((3000,)))


def test_cutmix_areas_follow_torchvisions(assert_same_distribution):
    reference, image = v2.CutMix(alpha=0.7), torch.empty(1, 1, 15, 22)
    expected = torch.tensor([reference.make_params([image])["lam_adjusted"] for _ in range(1000)])
    _, soft = A.CutMix(alpha=0.7, num_classes=2000)(image.expand(2000, -1, -1, -1), torch.arange(2000))
    assert_same_distribution((330 * soft.diag()).round(), (330 * expected).round())


def test_every_other_sample_is_a_likely_partner_and_the_sample_itself_is_not():
    transform = A.MixUp(alpha=50, num_classes=5)
    pairs = sum((transform(*numbered(5, 1))[1] > 0).int() for _ in range(200))
    assert (pairs.sum(dim=1) == 400).all()
    assert (pairs > 25).all()


def test_random_mix_splits_evenly_and_honours_p():
    x, y = numbered(1500, 1, 16, 16)
    mixed, soft = A.RandomMix(1500, 20, 20, p=0.6)(x, y)
    assert_labels_describe(mixed, soft)
    cut, untouched = mixed.flatten(1).std(dim=1) > 0.01, (mixed == x).flatten(1).all(dim=1)
    assert cut.float().mean() == pytest.approx(0.3, abs=0.05)
    assert untouched.float().mean() == pytest.approx(0.4, abs=0.05)


def test_random_mix_on_features_is_mixup():
    x, y = numbered(40, 6)
    assert (A.RandomMix(40, mixup_alpha=20)(x, y)[1].diag() < 1).all()
    with pytest.raises(ValueError, match="Use MixUp"):
        A.RandomMix(40, mixup_alpha=0)(x, y)


@pytest.mark.parametrize("kind", [list, tuple])
def test_several_inputs_share_one_pairing_and_weight(kind):
    inputs = kind(numbered(20, *shape)[0] for shape in [(4,), (3, 8, 8), (1, 8, 8), (2, 5)])
    mixed, soft = A.RandomMix(20)(inputs, torch.arange(20))
    assert type(mixed) is kind
    assert torch.equal(mixed[1][:, :1], mixed[2])
    for x in mixed:
        assert_labels_describe(x, soft)


def test_label_maps_are_cut_with_the_image():
    x, _ = numbered(6, 1, 8, 8)
    mixed, soft = A.CutMix(num_classes=6)(x, x[:, 0].long())
    assert not torch.equal(mixed, x)
    assert torch.equal(soft.argmax(dim=1), mixed[:, 0].long())


def test_ignored_labels_carry_no_weight():
    mixed, soft = A.MixUp(num_classes=3)(torch.tensor([[0.0], [1.0]]), torch.tensor([-100, 2]))
    torch.testing.assert_close(soft, mixed * torch.tensor([0, 0, 1]))


def test_probabilities_and_label_columns_mix_like_labels():
    x, y = numbered(5, 2, 4)
    results = []
    for transform, targets in [(A.RandomMix(5), y), (A.RandomMix(5), y[:, None]), (A.RandomMix(None), torch.eye(5))]:
        torch.manual_seed(0)
        results.append(transform(x, targets)[1])
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_dtype_and_layout_are_kept(pictures, dtype, layout):
    x, y = pictures(8).to(dtype).contiguous(memory_format=layout), torch.arange(8)
    mixed, _ = A.RandomMix(8)(x, y)
    assert (mixed.dtype, mixed.stride()) == (dtype, x.stride())
    torch.manual_seed(0)
    assert (mixed - A.RandomMix(8)(x.float(), y)[0]).abs().max() <= (1 if dtype == torch.bfloat16 else 0.5)


def test_gradients_flow_through_the_mix():
    x, y = numbered(10, 1, 6, 6)
    mixed, soft = A.RandomMix(10)(x.requires_grad_(), y)
    mixed.mean(dim=(1, 2, 3)).sum().backward()
    torch.testing.assert_close(x.grad.sum(dim=(1, 2, 3)), soft.sum(dim=0))


def test_an_empty_batch_stays_empty():
    mixed, soft = A.RandomMix(4)(*numbered(0, 3, 5, 5))
    assert (mixed.shape, soft.shape) == ((0, 3, 5, 5), (0, 4))


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (torch.zeros(2, 9, dtype=torch.long), torch.arange(2), TypeError, "token ids"),
        (torch.zeros(2, 1, 9, dtype=torch.bool), torch.arange(2), TypeError, "token ids"),
        (torch.zeros(3, 8, 8), torch.tensor(1), ValueError, "batch of N"),
        (torch.zeros(3, 8), torch.arange(2), ValueError, "batch of N"),
        ({"x": torch.zeros(2, 8)}, torch.arange(2), TypeError, "dict"),
        (torch.zeros(2, 8), torch.tensor([0, 3]), ValueError, "num_classes"),
    ],
)
def test_wrong_input_is_refused(x, y, error, message):
    with pytest.raises(error, match=message):
        A.RandomMix(3)(x, y)


def test_integer_labels_need_num_classes():
    with pytest.raises(ValueError, match="num_classes"):
        A.MixUp()(*numbered(2, 3))
