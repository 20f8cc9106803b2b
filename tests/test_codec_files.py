"""Bad files and wrong models, and the codec's commands."""

import csv
import random
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from helpers import (
    contents,
    exact_pipeline,
    list_results,
    python,
    quiet,
    random_images,
    ranks,
    small_pipeline,
    stock_unet,
    write_images,
)
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from ddpm_hf import DDPMPaperPipeline, UserError
from ddpm_hf.codec.header import Header, Model
from ddpm_hf.codec.reading import read

MODEL = Model((3, 8, 8), "a model")
FP32 = ("--precision", "fp32")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "in", ["a.png", "b.v2.png", "deeper/c.png"], (12, 10, 3))


def nudged():
    unet = stock_unet()
    with torch.no_grad():
        unet.conv_in.weight += 0.01 * torch.randn_like(unet.conv_in.weight)
    return small_pipeline(unet)


@pytest.mark.parametrize(
    "other",
    [
        nudged,
        lambda: small_pipeline(beta_end=0.39),
        lambda: small_pipeline(beta_start=1.1e-3),
        lambda: small_pipeline(prediction_type="v_prediction"),
    ],
)
def test_another_model_is_refused(pipe, other):
    with pytest.raises(UserError, match="another model"):
        other().decompress(pipe.compress("in/a.png", 20))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounded_weights_are_the_same_model(pipe, model, dtype):
    rounded = DDPMPaperPipeline.from_pretrained(model, dtype=dtype)
    assert rounded.unet.dtype == dtype and rounded.codec_model() == pipe.codec_model()


@given(st.integers(1, 2048), st.integers(1, 2048), st.none() | st.integers(0, 10**6), st.booleans(), st.integers(0, 31))
def test_a_header_reads_back_and_any_flipped_bit_is_caught(height, width, class_index, is_grey, level):
    header = Header(MODEL, (height, width), class_index, is_grey, level)
    data = header.to_bytes()
    assert read(data, MODEL)[0] == header
    flipped = [(int.from_bytes(data) ^ 1 << bit).to_bytes(len(data)) + bytes(9) for bit in range(8 * len(data))]
    for damaged in flipped + [data[:length] for length in range(len(data))]:
        with pytest.raises(UserError):
            read(damaged, MODEL)


def test_fuzzed_files_give_a_picture_or_an_error():
    pipe, chance = exact_pipeline(0.0, 0.5), random.Random(0)
    model = pipe.codec_model()
    good = [pipe.compress(picture, 40) for picture in ("in/a.png", random_images(1)[0])]
    readable = []
    for _ in range(3000):
        data = bytearray(chance.choice(good))
        start = chance.randrange(len(data))
        data[start : start + chance.randrange(40)] = chance.choice([chance.randbytes, bytes, b"\xff".__mul__])(
            chance.randrange(300)
        )
        try:
            read(data, model)
        except UserError as error:
            assert str(error).startswith("Cannot decode") and len(str(error)) < 150
        else:
            readable.append(data)
    assert 1000 < len(readable) < 2500
    for picture in pipe.decompress(readable[:60], sharp=True, output_type="np"):
        assert picture.shape in ((12, 10, 3), (8, 8, 3)) and np.isfinite(picture).all()


@pytest.mark.parametrize("size", [(0, 8), (2049, 2048), (1, 2**22), (2**27, 2**27)])
def test_a_true_check_does_not_get_an_absurd_size_through(size):
    with pytest.raises(UserError, match="2048x2048"):
        read(Header(MODEL, size).to_bytes(), MODEL)


def test_a_file_that_claims_to_be_large_takes_no_work_beyond_its_bytes():
    pipe = exact_pipeline(0.0, 0.5)
    picture = pipe.decompress(Header(pipe.codec_model(), (1000, 1000)).to_bytes() + bytes(999), sharp=True)
    assert picture.size == (1000, 1000) and not pipe.unet.batches


def test_other_files_are_named_as_such(pipe, tmp_path):
    data = pipe.compress("in/a.png", 20)
    header = Header.read(data, pipe.codec_model(), "")
    with (tmp_path / "long.ddpm").open("wb") as file:
        file.write(data)
        file.truncate(2**36)
    for source, cause in [
        ("in/a.png", "not a .ddpm"),
        (b"\xd2" + data[1:], "later release"),
        (b"", "ends within"),
        ("in", "no file"),
        ("long.ddpm", "damaged"),
        (replace(header, class_index=1).to_bytes(), "no classes"),
        (Image.open("in/a.png"), "Pass the bytes"),
    ]:
        with pytest.raises(UserError, match=cause):
            pipe.decompress(source)


@pytest.mark.parametrize(
    "limit", [{"max_bytes": 6}, {"max_bytes": 0}, {"max_bytes": 8.5}, {"psnr": 0}, {"psnr": np.nan}]
)
def test_a_senseless_limit_is_refused(pipe, limit):
    with pytest.raises(UserError):
        pipe.compress("in/a.png", **limit)


def test_the_commands_give_what_python_gives(cli, model, tmp_path):
    pipe = quiet(DDPMPaperPipeline.from_pretrained(model))
    cli("compress", model, "--image", "in/a.png", "--bytes", 50, *FP32)
    data = (tmp_path / "compressed.ddpm").read_bytes()
    assert len(data) == 50
    for flags in ([], ["--sharp"]):
        cli("decompress", model, "--input", "compressed.ddpm", "--overwrite", *flags, *FP32)
        expected = pipe.decompress(data, sharp=bool(flags))
        assert np.abs(np.asarray(Image.open("decompressed.png"), int) - expected).max() <= 1


@pytest.mark.slow
def test_a_folder_goes_there_and_back(cli, model, tmp_path):
    write_images(tmp_path / "in", ["small.png"], (8, 8, 3))
    cli("compress", model, "--image", "in", "--psnr", 22, "--output", "coded", *FP32)
    assert list_results(tmp_path / "coded") == {"a.ddpm", "b.v2.ddpm", "deeper/c.ddpm", "small.ddpm"}
    (tmp_path / "coded" / "._a.ddpm").write_text("macOS leaves these")
    cli("decompress", model, "--input", "coded", "--output", "out", *FP32)
    assert list_results(tmp_path / "out") == list_results(tmp_path / "in")
    for name in contents(tmp_path / "in"):
        pair = (np.asarray(Image.open(tmp_path / folder / name)) for folder in ("in", "out"))
        assert 21.95 < peak_signal_noise_ratio(*pair) < 22.5


def test_names_that_nearly_clash_each_get_a_file(cli, model, tmp_path):
    write_images(tmp_path / "alike", ["a.jpg", "a.png", "a.jpg.png"])
    cli("compress", model, "--image", "alike", "--bytes", 6, "--overwrite")
    assert list_results(tmp_path / "compressed") == {"a.jpg.ddpm", "a.png.ddpm", "a.jpg.png.ddpm"}


def test_adapters_must_be_merged_first(pipe):
    pipe.unet = get_peft_model(pipe.unet, LoraConfig(target_modules=["conv1"]))
    with pytest.raises(UserError, match="save_pretrained"):
        pipe.compress("in/a.png")


def test_one_bad_file_stops_a_folder_before_any_work(cli, cli_error, model, tmp_path):
    write_images(tmp_path / "in", ["z.png"], (80, 80, 3))
    assert "z.png" in cli_error("compress", model, "--image", "in", "--bytes", 30, "--output", "coded")
    (tmp_path / "in" / "z.png").unlink()
    cli("compress", model, "--image", "in", "--bytes", 10, "--output", "coded")
    (tmp_path / "coded" / "z.ddpm").write_bytes(b"\xd1")
    assert "z.ddpm" in cli_error("decompress", model, "--input", "coded", "--output", "out")
    assert not contents(tmp_path / "out")
    assert "no .ddpm files" in cli_error("decompress", model, "--input", "in")
    assert "exists" in cli_error("decompress", model, "--input", "coded/a.ddpm", "--output", "in/a.png")


@pytest.mark.slow
def test_a_model_of_five_bands_gives_a_tiff(cli, tmp_path):
    small_pipeline(stock_unet(in_channels=5, out_channels=5)).save_pretrained("bands")
    np.save("scan.npy", scan := random_images(1, (40, 36, 5))[0])
    cli("compress", "bands", "--image", "scan.npy", "--psnr", 20, *FP32)
    cli("decompress", "bands", "--input", "compressed.ddpm", *FP32)
    assert peak_signal_noise_ratio(scan, tifffile.imread("decompressed.tif")) > 19.95


@pytest.mark.slow
def test_processes_share_a_folder(model, tmp_path):
    python(*ranks(2), "-m", "ddpm_hf", "compress", model, "--image", "in", "--bytes", 12)
    python(*ranks(2), "-m", "ddpm_hf", "decompress", model, "--input", "compressed")
    assert list_results(tmp_path / "decompressed") == list_results(tmp_path / "in")


@pytest.mark.slow
def test_the_figures_show_real_files(cli, cli_error, model, tmp_path):
    pipe, pictures = exact_pipeline(0.0, 0.5), random_images(2)
    files = pipe.compress(pictures, 32)
    panel, curves = pipe.transmission(pictures), pipe.codec_curves(pictures)
    for column, point in enumerate(curves.points["ddpm_hf"]):
        starts = [file[: int(point.file_bytes)] for file in files]
        assert panel.column_labels[column] == f"{len(starts[0])} B"
        assert [row[column] for row in panel.rows[1::2]] == pipe.decompress(starts, sharp=True)
        errors = np.stack(pipe.decompress(starts)) - pictures.astype(float)
        assert point.rmse == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-5)

    command = ["figure", "rate-distortion", "--model", model, "--image", "in/a.png", "--output", "f.png"]
    (tmp_path / "f.codecs.csv").write_text("mine")
    assert "f.codecs.csv exists" in cli_error(*command)
    (tmp_path / "f.codecs.csv").unlink()
    cli(*command)
    rows = csv.DictReader((tmp_path / "f.codecs.csv").read_text().splitlines())
    assert {row["codec"] for row in rows} == {"ddpm_hf", "JPEG", "WebP", "AVIF"}
