"""The check for near-copies: few false alarms at any size, and every copy found."""

import numpy as np
import pytest
import torch
from helpers import random_images, seed
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage import data as sample_data
from torch.nn.functional import interpolate

from ddpm_hf import evaluate, train
from ddpm_hf.config.settings import DataSettings
from ddpm_hf.data import ImageSet, copies, load_images
from ddpm_hf.data.cache import spool


def noisy(images, sigma):
    return (images + sigma * torch.randn(images.shape, generator=seed())).round().clamp(0, 255).byte()


@pytest.fixture(scope="module")
def clothes():
    return load_images(DataSettings())


@pytest.mark.slow
@pytest.mark.parametrize("size", [20, 300])
def test_new_clothes_are_rarely_flagged_and_copies_always(clothes, size):
    new, alarms = clothes[1700:], []
    for start in range(0, min(300, 5 * size), size):
        train = clothes.select(slice(start, start + size))
        neighbours = copies.pixel_neighbours([new], train)
        alarms.append(len(copies.flagged(neighbours)) / len(new))
        assert copies.is_memorised(size, neighbours) is False
        tinted_mirrors = noisy(train[:20].flip(3) * 0.7 + 40, 3)
        found = copies.pixel_neighbours([tinted_mirrors], train)
        assert len(copies.flagged(found)) == 20 and found.indices[:, 0].tolist() == list(range(20))
        assert copies.is_memorised(size, found)
    assert np.mean(alarms) < 0.02


@pytest.mark.parametrize("size", [20, 100, 1000])
def test_the_threshold_gives_the_stated_share_for_an_exponential_tail(size):
    """Where −log ratio is exponential with mean s, the share of ratios under r is r^(1/s)."""
    generator, scale = seed(), 0.02
    pairs = torch.empty(3000, size // 2).exponential_(generator=generator).repeat(1, 2)
    draws = (-scale * pairs).exp()
    shares = [copies._threshold(ratios, 0.1) ** (1 / scale) for ratios in draws]
    assert np.mean(shares) == pytest.approx(copies.FALSE_ALARMS, rel=0.35)


@pytest.mark.slow
@settings(max_examples=8)
@given(st.sampled_from([20, 100]), st.integers(1, 200), st.integers(0, 1000))
@example(size=300, duplicates=200, start=2)  # A faint picture, repeated until it is near the data's mean.
def test_a_copy_is_found_among_many_near_duplicates(clothes, tmp_path_factory, size, duplicates, start):
    others = clothes[start : start + size]
    crowd = noisy(others[:1].repeat(min(duplicates, size) + 1, 1, 1, 1), 4)
    table = spool([others.numpy(), crowd[1:].numpy()], tmp_path_factory.mktemp("crowd") / "images.arrow")
    assert copies.flagged(copies.pixel_neighbours([crowd[:1]], ImageSet.of_table(table, clothes.shape))) == [0]


def test_a_copy_is_found_among_ten_near_duplicates(extractor, tmp_path):
    images = torch.tensor(random_images(60))
    crowd = noisy(images[:1].repeat(13, 1, 1, 1), 3)
    np.save(tmp_path / "train.npy", torch.cat([images[:30], crowd[1:]]))
    np.save(tmp_path / "samples.npy", torch.cat([images[30:], crowd[:1]]))
    report = evaluate(tmp_path / "samples.npy", tmp_path / "train.npy", extractor=extractor).report
    assert 30 in report["near_copies"] and report["memorised"]


def test_a_dozen_training_images_are_too_few_to_clear_a_model(extractor, tmp_path):
    np.save(tmp_path / "train.npy", random_images(12))
    np.save(tmp_path / "samples.npy", random_images(20, number=1))
    report = evaluate(tmp_path / "samples.npy", tmp_path / "train.npy", extractor=extractor).report
    assert report["memorised"] is None and "too few" in "".join(report["notes"])


@pytest.mark.parametrize("start", [0, 100, 200])
def test_a_hundred_images_do_not_make_new_ones_look_memorised(clothes, extractor, tmp_path, start):
    np.save(tmp_path / "train.npy", clothes[start : start + 100])
    np.save(tmp_path / "new.npy", clothes[1700:])
    report = evaluate(tmp_path / "new.npy", tmp_path / "train.npy", extractor=extractor).report
    assert report["memorised"] is False and report["near_copy_share"] < 0.04


@pytest.fixture(scope="module")
def tissue():
    return torch.tensor(sample_data.immunohistochemistry()).permute(2, 0, 1)


def cut_windows(image, corners, side=32):
    return torch.stack([image[:, top : top + side, left : left + side] for top, left in corners])


def create_image_set(images, directory):
    return ImageSet.of_table(spool([images.numpy()], directory / "images.arrow"), tuple(images.shape[1:]))


SUBJECT_CORNERS = [(top, left) for top in range(0, 240, 48) for left in range(0, 192, 48)]
OTHER_CORNERS = [(top, left) for top in range(256, 480, 32) for left in range(0, 480, 32)]


@pytest.mark.slow
@pytest.mark.parametrize("slices_per_subject", [10, 49])
def test_copies_are_found_when_every_image_has_near_duplicates(tissue, tmp_path, slices_per_subject):
    offsets = [divmod(index, 7) for index in range(slices_per_subject)]
    slices = cut_windows(tissue, [(top + y, left + x) for top, left in SUBJECT_CORNERS for y, x in offsets])
    samples = [noisy(slices[::slices_per_subject], 8), cut_windows(tissue, OTHER_CORNERS)]
    is_flagged = copies.pixel_neighbours(samples, create_image_set(slices, tmp_path)).closeness < 1
    assert is_flagged[:20].sum() >= 19 and is_flagged[20:].sum() <= 2


@pytest.mark.parametrize(("offset", "side"), [((2, 2), 32), ((-3, 5), 32), ((1, 4), 27), ((8, 0), 24)])
def test_shifted_and_cropped_copies_are_found(tissue, tmp_path, offset, side):
    corners = np.array(SUBJECT_CORNERS) + 8
    crops = interpolate(cut_windows(tissue, corners + offset, side), (32, 32), mode="bilinear")
    neighbors = copies.pixel_neighbours([noisy(crops, 3)], create_image_set(cut_windows(tissue, corners), tmp_path))
    assert (neighbors.closeness < 1).all() and neighbors.indices[:, 0].tolist() == list(range(20))


@pytest.mark.slow
def test_patches_are_found_at_any_offset_and_new_ones_are_cleared(tissue, extractor, tmp_path):
    Image.fromarray(tissue[:, :230, :250].permute(1, 2, 0).numpy()).save(tmp_path / "slide.png")
    corners = torch.randint(230 - 32, (40, 2), generator=seed()).tolist()
    options = {"extractor": extractor, "crop": "random"}
    copied = evaluate(noisy(cut_windows(tissue, corners), 3), tmp_path / "slide.png", **options).report
    assert len(copied["near_copies"]) >= 38 and copied["memorised"]
    assert evaluate(cut_windows(tissue, OTHER_CORNERS), tmp_path / "slide.png", **options).report["memorised"] is False


@pytest.mark.slow
def test_without_a_run_no_training_image_is_left_out_of_the_search(extractor):
    images = random_images(200)
    assert evaluate(images, images, extractor=extractor).report["near_copies"] == list(range(200))


class LookupNetwork(torch.nn.Module):
    """Predicts the target of the nearest stored input, or else the input itself."""

    def __init__(self, inputs, targets):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(()))
        self.inputs, self.targets = (torch.tensor(x).permute(0, 3, 1, 2) / 127.5 - 1 for x in (inputs, targets))

    def forward(self, x, index):
        distances, rows = torch.cdist(x[:, 3:].flatten(1), self.inputs.flatten(1)).min(1)
        return torch.where(distances[:, None, None, None] < 0.1, self.targets[rows], x[:, 3:]) + 0 * self.unused


@pytest.mark.parametrize("augment", [None, "hflip"])
@pytest.mark.parametrize(("stored_count", "expected"), [(24, True), (1, False)])
def test_pair_model_is_memorized_only_if_unseen_pairs_come_out_worse(tmp_path, stored_count, expected, augment):
    targets = random_images(24)
    inputs = (0.85 * targets + 0.15 * random_images(24, number=1)).astype(np.uint8)
    network = LookupNetwork(inputs[:stored_count], targets if expected else inputs)
    pairs = [{"image": image, "input": input_image} for image, input_image in zip(targets, inputs, strict=True)]
    options = {"input_column": "input", "prediction_type": "sample", "augment": augment, "max_steps": 1}
    assert train(pairs, network=network, output_dir=tmp_path, **options).record.verdict.memorised is expected
