"""Pictures of any size, depth and scale, alone and together."""

from itertools import chain

import numpy as np
import pytest
import torch
from gaussian_pictures import gaussian_pipeline, rms
from helpers import exact_pipeline, random_images, seed, small_pipeline, stock_unet
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ddpm_hf import UserError
from ddpm_hf.restoration import blocks

SIDES = st.integers(1, 700)
FEW = {"num_inference_steps": 3}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_SIDE", 16)


@given(SIDES, SIDES, st.sampled_from([8, 32, 200]), st.integers(1, 5))
def test_blocks_cover_a_picture_once_and_stay_small(height, width, side, factor):
    times = np.zeros((height * factor, width * factor), np.int8)
    for block in blocks.covering(times.shape, (3, side, side), factor):
        times[block.outer][block.inner][block.fades[0] :, block.fades[1] :] += 1
        assert max(block.size) <= max(256, 2 * side) + side + 9 * factor
        assert not any(end % factor for span in block.outer for end in (span.start, span.stop))
    assert (times == 1).all()


@given(st.lists(st.tuples(SIDES, SIDES, SIDES, st.integers(1, 40)), min_size=1, max_size=4))
def test_blocks_cover_a_hole_once_with_a_whole_window(boxes):
    hole = np.zeros((701, 750), bool)
    for top, left, height, width in boxes:
        hole[top : top + height, left : left + width] = True
    times = np.zeros(hole.shape, np.int8)
    for block in blocks.around(hole, (3, 32, 32)):
        times[block.outer][block.inner] += 1
        assert min(block.size) >= 32 and max(block.size) <= 256 + 16
    assert (times[hole] == 1).all()


def test_inpainting_works_only_near_the_hole():
    pipe, photo = gaussian_pipeline(), random_images(1, (300, 451, 3))[0]
    hole = np.zeros((300, 451), bool)
    hole[100:103, 200:203] = hole[-2:, -2:] = True
    (result,) = pipe.inpaint(photo, hole, **FEW).images
    assert np.array_equal((np.asarray(result) != photo).any(2), hole)
    assert pipe.unet.evaluations == 2 * 2 * 3
    diagonal = sum(np.prod(block.size) for block in blocks.around(np.eye(1000, dtype=bool), (3, 32, 32)))
    assert diagonal < 1000**2 / 8


def test_what_is_under_the_mask_does_not_count(pipe):
    first, second = random_images(2, (20, 11, 3))
    hole = np.arange(220).reshape(20, 11) % 7 < 3
    second[~hole] = first[~hole]
    assert pipe.inpaint(first, hole, 1, seed(), 3).images == pipe.inpaint(second, hole, 1, seed(), 3).images


@pytest.mark.parametrize("form", [list, np.stack, lambda masks: torch.tensor(np.stack(masks))[:, None]])
def test_each_picture_may_have_its_own_mask(pipe, form):
    pictures, masks = random_images(3), [np.indices((8, 8))[0] == row for row in range(3)]
    results = np.stack(pipe.inpaint(pictures, form(masks), **FEW).images)
    assert np.array_equal((results != pictures).any(3), masks)
    with pytest.raises(UserError, match="2 masks for 3"):
        pipe.inpaint(pictures, form(masks[:2]))


@pytest.mark.parametrize("colour", [(1, 1, 1), (2, 2, 2), (128, 0, 0)])
def test_a_mask_may_be_dark(pipe, colour):
    picture, hole = random_images(1)[0], np.eye(8, dtype=bool)
    mask = Image.fromarray(hole[..., None] * np.uint8(colour))
    assert np.array_equal((np.asarray(pipe.inpaint(picture, mask, **FEW).images[0]) != picture).any(2), hole)


@pytest.mark.parametrize(("dtype", "scale", "fault"), [(np.float32, 1 / 255, -9999), (np.uint16, 4, 65535)])
def test_the_fault_in_a_hole_does_not_set_the_scale(pipe, dtype, scale, fault):
    picture, hole = (random_images(1, (16, 16))[0] * float(scale)).astype(dtype), np.pad(np.ones((8, 8), bool), 4)
    picture[hole] = fault
    painted = pipe.inpaint(picture, hole, **FEW).images[0][hole]
    assert 0 <= painted.min() < painted.max() <= 256 * scale


def test_an_upscaled_sample_agrees_with_its_picture_where_blocks_join(small_blocks):
    picture = np.random.default_rng(0).uniform(0.4, 0.6, (4, 40)).astype(np.float32)
    (large,) = gaussian_pipeline().upscale(picture, 3, num_samples=1, **FEW).images
    assert np.abs(Image.fromarray(large).resize((40, 4), Image.BICUBIC) - picture).max() < 2 / 255


@pytest.mark.parametrize("size", [(3, 5), (8, 8), (5, 30), (37, 50)])
def test_windows_and_blocks_leave_no_trace(small_blocks, size):
    """For independent pixels, the posterior mean shrinks each by the same share."""
    pipe = exact_pipeline(0.0, 0.3)
    seen = np.random.default_rng(0).normal(0, 0.3, (*size, 3)).astype(np.float32)
    sigma = float(pipe.process.noise_to_signal[80])
    expected = seen * 0.3**2 / (0.3**2 + sigma**2)
    np.testing.assert_allclose(pipe.denoise(seen, sigma, window=(-1, 1)).images[0], expected, atol=1e-5)


def test_a_sample_goes_on_across_blocks(small_blocks):
    """Its colours change no more from one block to the next than anywhere else."""
    samples = np.stack(gaussian_pipeline().colorize(np.full((32, 32), 0.5), num_samples=24, generator=seed()).images)
    for axis in (1, 2):
        steps = np.diff(samples, axis=axis).swapaxes(0, axis)
        assert max(map(rms, steps[10:20])) < 1.15 * rms(steps[:10])


def test_a_sample_keeps_its_colour_across_blocks(small_blocks):
    """The model takes each picture for one flat colour."""
    pipe = gaussian_pipeline(0.01 * np.kron(np.ones((64, 64)), np.eye(3)) + 1e-6 * np.eye(192))
    samples = np.stack(pipe.colorize(np.full((8, 32), 0.5), num_samples=24, generator=seed()).images) - 0.5
    assert np.corrcoef(samples[:, 4, 10].ravel(), samples[:, 4, 16].ravel())[0, 1] > 0.5


SCALES = {
    "12 bits": (lambda x: (x * (4095 / 255)).round().astype(np.uint16), 4095 / 255, 0),
    "signed": (lambda x: x.astype(np.int16) * 4 - 500, 4, -500),
    "float": (lambda x: (x / 255).astype(np.float32), 1 / 255, 0),
    "big-endian": (lambda x: (x.astype(np.uint16) * 257).astype(">u2"), 257, 0),
}


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("method", ["denoise", "upscale", "colorize", "inpaint"])
def test_a_deep_picture_gives_the_same_in_its_own_units(pipe, scale, method):
    convert, step, black = SCALES[scale]
    picture = random_images(1, (9, 12, 3))[0]

    def run(image, step, **options):
        arguments = {"denoise": [20 * step], "inpaint": [np.eye(9, 12)]}.get(method, [])
        options |= {} if method == "denoise" else FEW
        return np.asarray(getattr(pipe, method)(image, *arguments, generator=seed(), **options).images[0])

    deep = run(convert(picture), step, window=(black, black + 255 * step))
    assert deep.dtype == convert(picture).dtype
    assert np.abs((deep - float(black)) / step - run(picture, 1)).max() < 1


@pytest.mark.parametrize("black", [0, -1])
def test_noise_past_the_ends_does_not_hide_a_float_pictures_range(pipe, black):
    stripes = np.where(np.arange(32) < 16, black, 1.0)[:, None, None]
    seen = stripes + np.random.default_rng(0).normal(0, 0.1, (32, 32, 3))
    assert np.array_equal(pipe.denoise(seen, 0.1).images, pipe.denoise(seen, 0.1, window=(black, 1)).images)


def test_values_that_the_model_cannot_draw_are_kept():
    pipe = small_pipeline(stock_unet(in_channels=1, out_channels=1))
    pipe.unet.register_to_config(_window="-160,240")
    scan = np.random.default_rng(0).uniform(-100, 200, (10, 10)).astype(np.float32)
    scan[0, :3] = (1500, -1000, np.nan)
    for result in (pipe.denoise(scan, 20).images[0], pipe.upscale(scan, **FEW).images[0][::2, ::2]):
        assert np.array_equal(result[0, :3], scan[0, :3], equal_nan=True)
        assert (result[1:] != scan[1:]).all() and -160 <= result[1:].min() < result[1:].max() <= 240


def test_each_form_comes_back_as_it_was_given(pipe):
    picture = Image.fromarray(random_images(1, (9, 10, 4))[0])
    assert pipe.denoise(picture, 9).images[0].getchannel("A") == picture.getchannel("A")
    assert pipe.upscale(picture.convert("LA"), **FEW).images[0].mode == "LA"
    assert pipe.denoise(Image.fromarray(np.eye(9, dtype=np.uint16) * 4000), 9).images[0].mode == "I;16"
    assert pipe.denoise(torch.rand(3, 9, 10), 0.1).images[0].shape == (3, 9, 10)
    assert pipe.denoise(torch.rand(2, 3, 9, 10), 0.1, output_type="np").images.shape == (2, 9, 10, 3)
    assert pipe.denoise(torch.rand(3, 9, 10), 0.1, output_type="pil").images[0].mode == "RGB"


def test_no_noise_changes_nothing(pipe):
    picture = random_images(1, (9, 10, 3))[0]
    assert np.array_equal(pipe.denoise(picture, 0).images[0], picture)


@pytest.mark.parametrize("num_samples", [0, 2])
def test_a_list_gives_what_its_pictures_give_alone(num_samples):
    pipe = small_pipeline(stock_unet(num_class_embeds=3))
    pictures = [*random_images(2), random_images(1, (9, 8))[0]]
    each = num_samples or 1

    def upscale(images, numbers):
        generators, labels = [seed(number) for number in numbers], [number % 3 for number in numbers]
        return pipe.upscale(images, num_samples=num_samples, generator=generators, class_labels=labels, **FEW).images

    alone = [upscale(picture, range(each * i, each * (i + 1))) for i, picture in enumerate(pictures)]
    for ours, expected in zip(upscale(pictures, range(3 * each)), chain(*alone), strict=True):
        assert np.abs(np.asarray(ours, int) - np.asarray(expected)).max() <= 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pipe, picture: pipe.denoise(picture, -1), "sigma"),
        (lambda pipe, picture: pipe.denoise(picture / 255, 25), "1 is white"),
        (lambda pipe, picture: pipe.denoise(picture[:3, :3]), "too small"),
        (lambda pipe, picture: pipe.denoise("absent.png"), "absent.png"),
        (lambda pipe, picture: pipe.denoise([]), "empty"),
        (lambda pipe, picture: pipe.denoise(np.zeros((20, 20, 6), np.uint8), 5), "6 channels"),
        (lambda pipe, picture: pipe.upscale(picture, 1.5), "whole number"),
        (lambda pipe, picture: pipe.upscale(np.zeros((3000, 3000), np.uint8), 4), "80 million"),
        (lambda pipe, picture: pipe.upscale(picture, num_samples=-1), "samples"),
        (lambda pipe, picture: pipe.inpaint(picture, np.ones((9, 8))), "9x8"),
        (lambda pipe, picture: pipe.inpaint(picture, np.zeros((8, 8))), "no white"),
        (lambda pipe, picture: pipe.invert(picture[:4]), "nothing smaller"),
        (lambda pipe, picture: pipe.translate(picture), "not trained on pairs"),
    ],
)
def test_mistakes_are_named(pipe, call, message):
    with pytest.raises(UserError, match=message):
        call(pipe, random_images(1)[0])


def test_a_grey_model_refuses_to_lose_a_pictures_colour():
    pipe = small_pipeline(stock_unet(in_channels=1, out_channels=1))
    with pytest.raises(UserError, match="for grey"):
        pipe.denoise(random_images(1)[0], 5)
    grey = Image.fromarray(random_images(1, (8, 8))[0])
    assert pipe.denoise(grey.convert("RGB"), 5).images[0] == pipe.denoise(grey, 5).images[0].convert("RGB")
