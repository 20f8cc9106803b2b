"""The commands that take a picture or a folder of them."""

import numpy as np
import pytest
import tifffile
from gaussian_pictures import rms
from helpers import contents, list_results, python, random_images, ranks, write_images
from PIL import Image

from ddpm_hf import DDPMPaperPipeline


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "in", ["a.png", "b.v2.png", "deeper/c.png"], (12, 10, 3))


def read(path):
    return np.asarray(Image.open(path), int)


@pytest.mark.parametrize("command", [["denoise", "--sigma", 20], ["upscale", "--steps", 2], ["colorize", "--steps", 2]])
def test_a_picture_in_a_folder_gets_the_same_whichever_others_are_there(cli, model, tmp_path, command):
    cli(*command, model, "--image", "in", "--output", "out", "--precision", "fp32")
    assert list_results(tmp_path / "out") == {"a.png", "b.v2.png", "deeper/c.png"}
    (tmp_path / "in" / "a.png").unlink()
    cli(*command, model, "--image", "in", "--output", "fewer", "--precision", "fp32")
    assert np.abs(read("fewer/deeper/c.png") - read("out/deeper/c.png")).max() <= 1


def test_the_command_gives_what_python_gives(cli, model):
    cli("denoise", model, "--image", "in/a.png", "--sigma", 30, "--precision", "fp32")
    (expected,) = DDPMPaperPipeline.from_pretrained(model).denoise("in/a.png", 30).images
    assert np.abs(read("denoised.png") - np.asarray(expected)).max() <= 1 < rms(read("in/a.png") - expected)


def test_samples_come_with_their_uncertainty(cli, model):
    cli("upscale", model, "--image", "in/a.png", "--output", "up.png", "--num-samples", 3, "--steps", 2)
    samples = np.stack([read(f"up-{number}.png") for number in (1, 2, 3)])
    np.testing.assert_allclose(np.load("up-uncertainty.npy"), np.sqrt(samples.var(0, ddof=1).mean(2)), atol=1e-3)
    assert read("up-uncertainty.png").shape == (24, 20, 3)


def test_a_float_scan_stays_one(cli, cli_error, model, tmp_path):
    tifffile.imwrite("in/a.tif", scan := random_images(1, (12, 10))[0] * np.float32(3) - 200)
    assert ".tif" in cli_error("denoise", model, "--image", "in/a.tif", "--output", "a.png")
    cli("denoise", model, "--image", "in", "--output", "out", "--sigma", 0)
    np.testing.assert_allclose(tifffile.imread("out/a.tif.tif"), scan, atol=1e-3, strict=True)
    assert (tmp_path / "out" / "a.png.png").exists()


def test_nothing_is_written_if_a_picture_or_a_name_cannot_be_used(cli_error, model, tmp_path):
    command = ["denoise", model, "--image", "in", "--sigma", 5, "--output"]
    assert "outside that folder" in cli_error(*command, "in/out")
    assert "must be one too" in cli_error(*command, "out.png")
    write_images(tmp_path / "out", ["deeper/c.png"])
    before = contents(tmp_path / "out")
    assert "--overwrite" in cli_error(*command, "out")
    (tmp_path / "in" / "z.png").write_bytes(b"\x89PNG")
    assert "z.png" in cli_error(*command, "out", "--overwrite")
    tifffile.imwrite("in/z.png", random_images(1, (8, 8, 5))[0], photometric="minisblack", planarconfig="contig")
    assert "5 channels" in cli_error(*command, "out", "--overwrite")
    assert contents(tmp_path / "out") == before


def test_each_picture_may_have_its_own_mask(cli, cli_error, model, tmp_path):
    (tmp_path / "masks").mkdir()
    command = ["inpaint", model, "--image", "in", "--mask", "masks", "--output", "out", "--steps", 2]
    names = ["a", "b.v2", "deeper/c"]
    for row, name in enumerate(names):
        if row == 2:
            assert "deeper/c.png" in cli_error(*command)
        Image.fromarray(np.indices((12, 10))[0] == row).save(f"masks/{name.rpartition('/')[2]}.bmp")
    cli(*command)
    for row, name in enumerate(names):
        assert np.flatnonzero((read(f"out/{name}.png") != read(f"in/{name}.png")).any((1, 2))).tolist() == [row]


def test_an_anomaly_map_comes_with_its_numbers(cli, model):
    cli("anomaly-map", model, "--image", "in", "--output", "maps")
    scores, heat = np.load("maps/b.v2.npy"), read("maps/b.v2.png")
    assert scores.shape == heat.shape[:2] == (12, 10) and (scores > 0).all()


def test_inverting_and_going_back(cli, cli_error, model):
    options = ["invert", model, "--steps", 4, "--precision", "fp32"]
    cli(*options, "--image", "in", "--output", "noise")
    cli(*options, "--image", "noise", "--output", "again", "--back")
    pipe = DDPMPaperPipeline.from_pretrained(model)
    (expected,) = pipe(latents=pipe.invert("in/a.png", 4).images, num_inference_steps=4).images
    assert np.abs(read("again/a.png") - np.asarray(expected)).max() <= 2
    assert "not noise" in cli_error(*options, "--image", "in/a.png", "--back")


@pytest.mark.slow
def test_processes_share_a_folder(cli, model, tmp_path):
    command = ["upscale", model, "--image", "in", "--steps", 2, "--precision", "fp32", "--output"]
    cli(*command, "alone")
    python(*ranks(2), "-m", "ddpm_hf", *command, "shared")
    assert contents(tmp_path / "shared").keys() == contents(tmp_path / "alone").keys()
    assert np.abs(read("shared/b.v2.png") - read("alone/b.v2.png")).max() <= 1
