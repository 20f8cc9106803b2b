"""The progressive code: what it achieves, and that its files stay readable."""

import math

import codec_by_the_book
import numpy as np
import pytest
import torch
from gaussian_pictures import draw, gaussian_pipeline, rms
from helpers import ROOT, exact_pipeline, quiet, random_images, seed, small_pipeline, stock_unet
from PIL import Image
from skimage import data as photographs
from skimage.metrics import peak_signal_noise_ratio

from ddpm_hf import DDPMPaperPipeline, UserError
from ddpm_hf.codec.classical import CODECS
from ddpm_hf.codec.header import Header, Model
from ddpm_hf.codec.receiver import Received
from ddpm_hf.codec.search import likeliest_code

STORED = ROOT / "tests" / "stored"


def decibels(picture, truth):
    return peak_signal_noise_ratio(np.asarray(truth), np.asarray(picture))


def as_bytes(values):
    return (255 * values).round().clip(0, 255).astype(np.uint8)


def photograph(height=32, width=32):
    return np.asarray(Image.fromarray(photographs.astronaut()[:256, 96:352]).resize((width, height)))


@pytest.fixture(scope="module")
def gaussian():
    return gaussian_pipeline()


@pytest.mark.slow
@pytest.mark.parametrize("size", [(8, 8), (16, 24)])
def test_white_noise_takes_little_more_than_shannons_rate(size):
    std = 0.25
    pictures = as_bytes(0.5 + std / 2 * np.random.default_rng(0).standard_normal((12, *size, 3)))
    pipe = exact_pipeline(0.0, std)
    files = pipe.compress(pictures, 6 + pictures[0].size // 4)
    error = rms(np.stack(pipe.decompress(files)) - pictures.astype(float))
    shannon = math.log2(127.5 * std / error)
    assert 1 < 2 / shannon < 1.45


def test_every_start_of_a_file_decodes_and_longer_ones_are_better(gaussian):
    (picture,) = as_bytes(draw(1))
    data = gaussian.compress(picture, 90)
    decoded = gaussian.decompress([data[:length] for length in range(4, 91)])
    qualities = np.array([decibels(each, picture) for each in decoded])
    assert len(data) == 90 and np.ptp(decoded[0]) == 0
    assert (qualities[8:] > qualities[:-8]).all() and qualities[-1] > qualities[0] + 15


@pytest.mark.parametrize("wanted", [29, 33.3, 48])
def test_the_psnr_is_reached_with_few_bytes_to_spare(gaussian, wanted):
    pictures = as_bytes(draw(6))
    decoded = gaussian.decompress(gaussian.compress(pictures, psnr=wanted))
    excess = np.array(list(map(decibels, decoded, pictures, strict=True))) - wanted
    assert excess.min() >= 0 and excess.mean() < 0.3


def test_the_first_limit_to_be_met_counts(gaussian):
    (picture,) = as_bytes(draw(1))
    assert len(gaussian.compress(picture, 20, psnr=40)) == 20
    assert gaussian.compress(picture, 150, psnr=30) == gaussian.compress(picture)


def test_a_file_ends_when_it_is_exact(gaussian):
    flat = np.full((8, 8, 3), 140, np.uint8)
    data = gaussian.compress(flat, 10**9)
    assert len(data) < 196 and np.array_equal(gaussian.decompress(data), flat)


def test_a_psnr_out_of_reach_gives_the_best_file_and_a_warning(pipe, caplog):
    assert len(pipe.compress(random_images(1)[0], psnr=90)) == 4 + 192 and "reaches only" in caplog.text


def test_the_sharp_picture_has_the_detail_of_a_sample(gaussian):
    """Theory: it has the data's variance, and is at most 3 dB further away."""
    pictures = as_bytes(draw(32))
    files = gaussian.compress(pictures, 10)
    faithful, sharp = (np.stack(gaussian.decompress(files, sharp=choice)) for choice in (False, True))
    detail = [rms(np.diff(each.astype(float), axis=1)) for each in (faithful, sharp, pictures)]
    assert detail[0] < 0.6 * detail[2] and 0.8 < detail[1] / detail[2] < 1.1
    assert 0.5 < decibels(faithful, pictures) - decibels(sharp, pictures) < 3


@pytest.mark.parametrize("size", [(1, 1), (5, 7), (3, 30), (9, 8), (21, 35)])
def test_any_size_comes_back(gaussian, size):
    picture = photograph(*size)
    assert decibels(gaussian.decompress(gaussian.compress(picture, psnr=27)), picture) >= 27


def test_a_grey_picture_comes_back_grey(gaussian):
    grey = Image.fromarray(photograph(8, 8)).convert("L")
    decoded = gaussian.decompress(gaussian.compress(grey))
    assert decoded.mode == "L" and decibels(decoded, grey) >= 30


def test_what_a_file_cannot_keep_is_named(gaussian, caplog):
    clear = np.zeros((8, 8, 4), np.uint8)
    assert decibels(gaussian.decompress(gaussian.compress(clear)), np.full((8, 8, 3), 255, np.uint8)) >= 30
    gaussian.compress(photograph(8, 8).astype(np.uint16) * 257)
    assert "transparency" in caplog.text and "256 levels" in caplog.text


def test_the_file_keeps_the_class():
    unet = stock_unet(num_class_embeds=201)
    unet.register_to_config(_class_names=[f"kind {number}" for number in range(200)])
    pipe, pictures = small_pipeline(unet), [photograph(8, 8)] * 3
    files = pipe.compress(pictures, psnr=20, class_labels=["kind 3", None, 199])
    headers = [Header.read(file, pipe.codec_model(), "") for file in files]
    assert [(header.class_index, len(header.to_bytes())) for header in headers] == [(3, 5), (None, 4), (199, 6)]
    assert min(map(decibels, pipe.decompress(files), pictures, strict=True)) >= 20


def test_pictures_go_in_batches_that_change_nothing():
    pipe = exact_pipeline(0.0, 0.5)
    pictures = [photograph(8, 8), photograph(12, 8), random_images(1)[0]]
    files = pipe.compress(pictures, 30)
    assert 1 not in pipe.unet.batches
    assert files == [pipe.compress(picture, 30) for picture in pictures]
    assert pipe.decompress(files) == [pipe.decompress(file) for file in files]


def test_the_search_finds_the_best_of_all_codes(pipe):
    header = Header(pipe.codec_model(), (8, 16))
    residual = torch.randn(header.shape, generator=seed())
    code = likeliest_code(residual, Received.nothing(header), 3, 2)

    # The second lane, whose bytes say nothing of the pace.
    draws = [np.array(codec_by_the_book.draws(residual.numel(), offset))[1::2].T for offset in (0, 2, 4)]
    values, rows = residual.flatten()[1::2].numpy(), np.arange(65536)[:, None]
    products = [
        (1 - 2.0 * (np.bitwise_count(rows & columns.astype(int)) % 2)) @ (normal * values) for columns, normal in draws
    ]
    sums = products[0][:256, None, None] + products[1].reshape(256, 256, 1) + products[2].reshape(256, 256)
    assert tuple(code[:, 1]) == np.unravel_index(sums.argmax(), sums.shape)


@pytest.mark.parametrize(
    ("side", "size", "max_bytes"),
    [(8, (8, 8), 9), (8, (8, 8), 190), (8, (13, 22), 101), (8, (5, 8), 40), (32, (32, 32), 341)],
)
def test_the_documented_format_is_the_real_one(side, size, max_bytes):
    pipe = gaussian_pipeline() if side == 8 else exact_pipeline(0.0, 0.5)
    pipe.unet.register_to_config(sample_size=side)
    data = pipe.compress(photograph(*size), max_bytes)
    expected = codec_by_the_book.decode(data, pipe.unet, pipe.process.alpha_bar[1:].numpy(), side)
    np.testing.assert_allclose(255 * pipe.decompress(data, output_type="np"), expected, atol=0.05)


def test_a_step_has_few_rounds_however_large_the_model():
    """Each round costs a pass over the picture, so the time would otherwise grow with the square of its size."""
    header = Header(Model((3, 1024, 1024), ""), (1024, 1024))
    assert max(header.step(sent)[0] for sent in range(0, header.longest_body, 997)) < 32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "wanted", "is_float32"), [("bf16", 14, False), ("bf16", 32, True), ("int8", 14, True)]
)
def test_a_picture_too_fine_for_the_precision_is_coded_in_float32(precision, wanted, is_float32):
    exact, coarse = (
        small_pipeline(stock_unet(block_out_channels=(64, 64)), prediction_type="v_prediction") for _ in "ab"
    )
    exact.enable_fast_inference("fp32")
    coarse.enable_fast_inference(precision)
    data = exact.compress(photograph(8, 8), psnr=wanted)
    first, second = (pipe.decompress(data, output_type="pt") for pipe in (exact, coarse))
    assert torch.equal(first, second) == is_float32


def test_rounded_weights_refuse_a_picture_that_they_would_spoil(pipe):
    data = pipe.compress(photograph(8, 8), psnr=32)
    pipe.unet.to(torch.bfloat16)
    assert pipe.decompress(data[:10]).size == (8, 8)
    with pytest.raises(UserError, match="float32"):
        pipe.decompress(data)


@pytest.mark.parametrize("name", ["own-size", "larger", "grey"])
def test_stored_files_decode_as_they_did(name):
    pipe = quiet(DDPMPaperPipeline.from_pretrained(STORED / "codec-v1" / "model"))
    for sharp, tail in ((False, ""), (True, "-sharp")):
        decoded = pipe.decompress(STORED / "codec-v1" / f"{name}.ddpm", sharp=sharp)
        assert np.abs(np.asarray(decoded, int) - Image.open(STORED / "codec-v1" / f"{name}{tail}.png")).max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "length"), [(None, 500), ("bf16", 80)])
def test_a_stored_file_of_the_papers_model_decodes_in_any_precision(google, precision, length):
    pipe = quiet(DDPMPaperPipeline(google.unet, google.scheduler))
    if precision:
        pipe.enable_fast_inference(precision)
    decoded = pipe.decompress((STORED / "codec-v1" / "google.ddpm").read_bytes()[:length])
    stored = Image.open(STORED / "codec-v1" / f"google-{length}.png")
    assert decibels(decoded, photograph()) == pytest.approx(decibels(stored, photograph()), abs=0.1)


@pytest.mark.slow
def test_the_papers_model_halves_webps_size(google):
    picture = photograph()
    trials = CODECS["WebP"].trials(torch.tensor(picture).permute(2, 0, 1), range(101))
    webp = min(len(file) for file, decoded in trials if decibels(decoded.permute(1, 2, 0), picture) >= 26.5)
    assert 2 * len(google.compress(picture, psnr=26.5)) < webp


@pytest.mark.parametrize("name", CODECS)
def test_a_classical_header_is_all_but_the_picture(name):
    """A flat picture takes next to nothing, and noise takes a lot."""
    codec = CODECS[name]

    def payload(picture):
        file, _ = next(codec.trials(torch.tensor(picture).permute(2, 0, 1), range(90, 91)))
        return len(file) - codec.header_bytes(file)

    assert 0 < payload(np.full((16, 16, 3), 128, np.uint8)) < 25 and payload(random_images(1, (16, 16, 3))[0]) > 150
