"""Scaling to 8 bits keeps the levels of every image and band, in training data and in a model's inputs."""

import numpy as np
import pytest
import tifffile
from helpers import TRAIN, load, pixels, small_pipeline, stock_unet
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ddpm_hf import DDPMPaperPipeline, UserError


def make_unit_images(count, shape=(16, 16)):
    return np.random.default_rng(0).random((count, *shape), np.float32)


def write_tiffs(directory, images):
    directory.mkdir(exist_ok=True)
    for index, image in enumerate(images):
        options = {"planarconfig": "contig"} if image.ndim == 3 else {}
        tifffile.imwrite(directory / f"{index:02}.tif", image, photometric="minisblack", **options)
    return directory


def count_levels(image):
    return len(np.unique(image))


def make_model(window):
    pipe = small_pipeline(stock_unet(in_channels=1, out_channels=1))
    pipe.unet.register_to_config(_window=window)
    return pipe


@pytest.mark.parametrize("sentinel", [-9999, 1e6])
def test_an_untagged_no_data_value_does_not_set_the_window(tmp_path, sentinel):
    images = make_unit_images(20)
    images[3, 5] = sentinel
    decoded = pixels(load(write_tiffs(tmp_path, images)).train)[..., 0]
    assert np.array_equal(decoded, (images.clip(0, 1) * 255).round())


def test_one_file_in_other_units_is_named_and_can_be_skipped(tmp_path):
    images = list(make_unit_images(20))
    images[7] = (images[7] * 65535).astype(np.uint16)
    write_tiffs(tmp_path, images)
    with pytest.raises(UserError, match=r"07\.tif"):
        load(tmp_path)
    decoded = pixels(load(tmp_path, skip_unreadable=True).train)
    assert len(decoded) == 19 and min(map(count_levels, decoded)) > 128


def test_loading_stops_and_names_a_file_if_most_images_would_collapse(tmp_path):
    images = make_unit_images(20)
    images[:8] *= 1e4
    with pytest.raises(UserError, match=r"0[0-7]\.tif"):
        load(write_tiffs(tmp_path, images))


def test_bands_in_different_units_get_their_own_windows(cli, tmp_path):
    images = make_unit_images(6, (8, 8, 5)) * np.float32([1, 4000, 0.01, 30, 9000]) + np.float32([0, 0, 0, 270, 0])
    write_tiffs(tmp_path / "data", images)
    decoded = pixels(load(tmp_path / "data", channels=5).train)
    assert min(count_levels(decoded[..., band]) for band in range(5)) > 128
    cli(*TRAIN, "--dataset", tmp_path / "data", "--channels", 5, "--output-dir", tmp_path / "run")
    pipe = DDPMPaperPipeline.from_pretrained(tmp_path / "run")
    np.testing.assert_allclose(pipe.denoise(images[0], 0).images[0], images[0], rtol=2e-3, atol=1e-5)
    assert pipe.upscale(images[0], num_inference_steps=2).images[0].mean((0, 1)) == pytest.approx(
        images[0].mean((0, 1)), rel=0.05
    )


@settings(max_examples=12)
@given(exponent=st.integers(-8, 8), offset=st.sampled_from([0, -0.5, 3, -40]))
def test_floats_keep_their_levels_at_any_scale(tmp_path_factory, exponent, offset):
    images = (make_unit_images(4) + offset) * np.float32(3 * 10.0**exponent)
    decoded = pixels(load(write_tiffs(tmp_path_factory.mktemp("scaled"), images)).train)[..., 0]
    assert count_levels(decoded) > 32
    assert np.corrcoef(decoded.ravel(), images.ravel())[0, 1] > 0.999


def test_faint_floats_get_their_own_range(tmp_path):
    assert count_levels(pixels(load(write_tiffs(tmp_path, make_unit_images(4) * 0.003)).train)) > 200


@pytest.mark.parametrize(("scale", "dtype"), [(65535, np.uint16), (255, np.float32)])
def test_a_model_of_unit_floats_reads_an_input_in_its_own_range(tmp_path, scale, dtype):
    pipe = make_model("0,1")
    (unit_image,) = make_unit_images(1)
    image = (unit_image * scale).astype(dtype)
    (expected,) = pipe.denoise(unit_image, 0.1).images
    np.testing.assert_allclose(pipe.denoise(image, 0.1 * scale).images[0] / scale, expected, atol=2e-3)
    decoded = np.asarray(pipe.decompress(pipe.compress(image, psnr=20)))
    assert np.abs(decoded / 255 - unit_image).mean() < 0.12


def test_an_input_that_would_saturate_is_refused_with_its_window(tmp_path):
    Image.fromarray((make_unit_images(1)[0] * 65535).astype(np.uint16)).save(path := tmp_path / "bright.png")
    with pytest.raises(UserError, match=r"bright\.png.*window.?0,65535"):
        make_model("0,1023").denoise(path, 5)
