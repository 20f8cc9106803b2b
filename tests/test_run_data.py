"""A run remembers its data: where it was, and how it was read, scaled and split."""

import csv
import json
import shutil

import imagecodecs
import numpy as np
import pytest
from helpers import TRAIN, contents, random_images, write_images
from PIL import Image

import ddpm_hf
from ddpm_hf.config.settings import DataSettings
from ddpm_hf.data import load_training_data

QUICK = ["--evaluations", 2, "--json"]


def scored_names(cli, *arguments, folder):
    cli("likelihood", *arguments, *QUICK, "--csv", folder / "scores.csv")
    names = [row["image"] for row in csv.DictReader((folder / "scores.csv").read_text().splitlines())]
    (folder / "scores.csv").unlink()
    return names


@pytest.fixture
def quickly(extractor):
    """Flags that keep a command short, should it wrongly go ahead."""
    small = {"evaluate": ["--extractor", extractor, "--num-images", 11], "likelihood": ["--max-images", 1]}
    return lambda command: small.get(command, [])


@pytest.mark.slow
def test_each_command_uses_the_runs_data_from_any_folder(cli, extractor, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "data", [f"{i}.png" for i in range(120)])
    cli(*TRAIN, "--dataset", "data", "--output-dir", "run")
    monkeypatch.chdir(tmp_path / "run")
    likelihood = json.loads(cli("likelihood", ".", *QUICK))
    assert (likelihood["num_images"], likelihood["reference"]["split"]) == (6, "held-out")
    quality = json.loads(cli("evaluate", ".", "--num-images", 12, "--steps", 2, "--extractor", extractor, "--json"))
    assert quality["reference"] == json.loads((tmp_path / "run" / "record.json").read_text())["training"]["data"]
    cli("fit-variance", ".")
    cli("figure", "forward", "--model", ".")
    cli("train", "--output-dir", ".", "--resume", "--max-steps", 3)
    assert "Fitted to 114 images" in caplog.text and "Fashion" not in caplog.text


@pytest.mark.parametrize("command", [["likelihood"], ["evaluate"], ["fit-variance"], ["figure", "bound", "--model"]])
def test_a_model_with_no_run_needs_its_data_named(cli_error, quickly, model, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(model, tmp_path / "model")
    assert "--dataset" in cli_error(*command, folder, *quickly(command[0]))
    assert contents(folder / "scheduler") == contents(model / "scheduler")


def test_held_out_images_are_the_runs_however_they_were_read(cli, tmp_path):
    write_images(tmp_path / "data", [f"{i}.png" for i in range(120)], (8, 8, 4))
    cli(*TRAIN, "--dataset", tmp_path / "data", "--background", "black", "--output-dir", tmp_path / "run")
    held_out = load_training_data(DataSettings(dataset=tmp_path / "data", background="black")).held_out.names
    options = [tmp_path / "run", "--split", "held-out", "--dataset"]
    assert scored_names(cli, *options, tmp_path / "data", folder=tmp_path) == held_out
    assert scored_names(cli, *options, shutil.move(tmp_path / "data", tmp_path / "moved"), folder=tmp_path) == held_out


@pytest.mark.slow
def test_a_copy_of_the_data_is_known_by_its_images(cli, run, tmp_path):
    options = [run, "--dataset", shutil.copytree(tmp_path / "data", tmp_path / "copy"), *QUICK]
    assert json.loads(cli("likelihood", *options))["reference"]["split"] == "held-out"
    assert "trained on 114 of them" in cli("likelihood", *options, "--split", "train")


def test_held_out_is_refused_for_other_data(cli_error, run, tmp_path):
    write_images(tmp_path / "other", [f"{i}.png" for i in range(130)])
    assert "not those" in cli_error("likelihood", run, "--dataset", tmp_path / "other", "--split", "held-out")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["likelihood", "evaluate", "fit-variance"])
def test_changed_and_missing_data_is_noticed(cli_error, quickly, run, tmp_path, command):
    for path in sorted((tmp_path / "data").iterdir())[:10]:
        path.unlink()
    assert "not those that the model was trained on" in cli_error(command, run, *quickly(command))
    shutil.rmtree(tmp_path / "data")
    assert "If it has moved" in cli_error(command, run, *quickly(command))


def test_renamed_files_are_still_the_runs_data(cli, run, tmp_path):
    (tmp_path / "data" / "000.png").rename(tmp_path / "data" / "zebra.png")
    assert json.loads(cli("likelihood", run, *QUICK))["num_images"] == 6


def test_a_score_says_how_many_of_its_images_were_trained_on(cli, tmp_path):
    images = random_images(12)
    np.savez(tmp_path / "data.npz", train=images[:8], test=images[6:])
    assert len(load_training_data(DataSettings(dataset=tmp_path / "data.npz")).held_out) == 4
    cli(*TRAIN, "--dataset", tmp_path / "data.npz", "--output-dir", tmp_path / "run")
    method = json.loads(cli("likelihood", tmp_path / "run", *QUICK))["methods"]["bits_per_dim"]
    assert "6 images of a local dataset (test: the model was trained on 2 of them)" in method


@pytest.mark.slow
def test_samples_score_as_their_model_does_at_another_size(cli, extractor, tmp_path):
    np.save(tmp_path / "data.npy", random_images(30, (16, 16, 3)))
    cli(*TRAIN, "--dataset", tmp_path / "data.npy", "--resolution", 8, "--output-dir", tmp_path / "run")
    drawing, options = (
        ["--num-images", 12, "--steps", 2],
        ["--dataset", tmp_path / "data.npy", "--extractor", extractor],
    )
    cli("sample", tmp_path / "run", *drawing, "--output-dir", tmp_path / "s")
    of_model = json.loads(cli("evaluate", tmp_path / "run", *drawing, *options, "--json"))
    assert json.loads(cli("evaluate", tmp_path / "s", *options, "--json")) == of_model
    shutil.copytree(tmp_path / "s", tmp_path / "bare", ignore=shutil.ignore_patterns(".*", "*.json", "grid.png"))
    assert json.loads(cli("evaluate", tmp_path / "bare", *options, "--json"))["kid"] == of_model["kid"]


@pytest.mark.slow
def test_python_evaluates_a_runs_folder_as_the_command_does(cli, run, extractor, tmp_path):
    report = ddpm_hf.evaluate(str(run), tmp_path / "data", num_images=12, steps=2, extractor=extractor).report
    assert json.loads((run / "record.json").read_text())["scores"]["quality"]["kid"] == report["kid"]
    command = ["evaluate", run, "--num-images", 12, "--steps", 2, "--extractor", extractor, "--json"]
    assert json.loads(cli(*command)) == report


@pytest.fixture
def inpaint(cli, tmp_path):
    hole = np.arange(64).reshape(8, 8) < 24
    Image.fromarray(hole).save(tmp_path / "mask.png")

    def run(model, image):
        (tmp_path / "in.png").write_bytes(imagecodecs.png_encode(image))
        files = ["--image", tmp_path / "in.png", "--mask", tmp_path / "mask.png", "--output", tmp_path / "out.png"]
        cli("inpaint", model, *files, "--steps", 4, "--overwrite")
        result = imagecodecs.png_decode((tmp_path / "out.png").read_bytes())
        assert result.dtype == image.dtype and np.array_equal(result[~hole], image[~hole])
        return result[hole]

    return run


def test_a_dark_scan_is_inpainted_on_the_scale_of_training(cli, inpaint, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.png").write_bytes(imagecodecs.png_encode(np.full((8, 8), 4000, np.uint16)))
    cli(*TRAIN, "--dataset", tmp_path / "data", "--output-dir", tmp_path / "run")
    shutil.rmtree(tmp_path / "data")
    (tmp_path / "run" / "record.json").unlink()  # As in a copy from the Hub.
    dark = random_images(1, (8, 8))[0] // 4
    as_bytes = inpaint(tmp_path / "run", dark)
    as_scan = inpaint(tmp_path / "run", (dark * (4095 / 255)).round().astype(np.uint16))
    assert np.array_equal((as_scan * (255 / 4095)).round(), as_bytes)


def test_inpainting_keeps_transparency(inpaint, model):
    assert (inpaint(model, random_images(1, (8, 8, 4))[0])[:, 3] == 255).all()
