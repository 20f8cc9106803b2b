"""Large pictures as patches, and models of any number of channels."""

import json

import numpy as np
import pytest
import tifffile
import torch
from helpers import TRAIN, assert_same_weights, exact_pipeline, load, pixels, random_images, seed
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ddpm_hf import DDPMPaperPipeline, Denoiser, Process
from ddpm_hf.config.settings import DataSettings, TrainSettings
from ddpm_hf.data import as_tables, load_training_data
from ddpm_hf.hub import write_card
from ddpm_hf.runtime.team import Team
from ddpm_hf.sampling.tiling import Tiling
from ddpm_hf.training.batches import Batches

SIZES = [(40, 50), (40, 30), (17, 90), (200, 200), (30, 30)]


def map_of_places(index, height, width):
    """Each pixel says which picture it is of, and where it lies."""
    return np.dstack([np.full((height, width), index), *np.indices((height, width))]).astype(np.uint8)


@pytest.fixture
def slides(tmp_path):
    (tmp_path / "slides").mkdir()
    for index, size in enumerate(SIZES):
        Image.fromarray(map_of_places(index, *size)).save(tmp_path / "slides" / f"{index}.png")
    return tmp_path / "slides"


def test_whole_pictures_are_held_out_and_tiles_cover_the_rest(slides):
    data = load(slides, crop="random", resolution=16)
    seen, unseen = ({tuple(pixel) for pixel in pixels(part).reshape(-1, 3)} for part in data)
    (held,) = {index for index, _, _ in unseen}
    assert held != 3 and held not in {index for index, _, _ in seen}
    assert len(seen) + len(unseen) == sum(height * width for height, width in SIZES)


def test_training_draws_from_every_place_by_area():
    pictures = [map_of_places(0, 16, 24), map_of_places(1, 8, 16)]
    train = load_training_data(DataSettings(crop="random", resolution=8), as_tables(pictures)).train
    batches = Batches(train, Process(), TrainSettings(batch_size=4000), Team(torch.device("cpu")))
    patches = ((batches.draw(0)[0].x0 + 1) * 127.5).round().permute(0, 2, 3, 1).numpy().astype(int)
    corners = patches[:, 0, 0]
    assert len(np.unique(corners, axis=0)) == 9 * 17 + 9 and corners[:, 0].mean() == 0.25
    assert (patches - corners[:, None, None] == map_of_places(0, 8, 8)).all()


def test_shrinking_names_the_flag_and_a_small_picture_is_named(slides):
    assert "--crop random" in " ".join(load(slides, resolution=16).describe())
    assert "--crop" not in " ".join(load(slides, resolution=96).describe())
    with pytest.raises(ValueError, match=r"2\.png \(at 17x90 it is smaller than a patch"):
        load(slides, crop="random", resolution=24)


@pytest.mark.slow
def test_a_run_on_patches_resumes_is_scored_and_draws_larger(cli, cli_error, slides, extractor, tmp_path):
    command = [*TRAIN, "--dataset", slides, "--crop", "random", "--resolution", 8]
    cli(*command, "--output-dir", tmp_path / "whole", "--max-steps", 3)
    cli(*command, "--output-dir", run := tmp_path / "run")
    cli("train", "--output-dir", run, "--resume", "--max-steps", 3)
    assert_same_weights(run, tmp_path / "whole")
    score = json.loads(cli("likelihood", run, "--evaluations", 2, "--json"))
    assert not score["resized"] and score["num_images"] == len(load(slides, crop="random", resolution=8).held_out)
    report = json.loads(
        cli(
            "evaluate", run, "--num-images", 11, "--steps", 2, "--extractor", extractor, "--max-reference", 20, "--json"
        )
    )
    assert report["memorised"] is False
    sample = ["sample", run, "--steps", 2, "--num-images", 1, "--output-dir", tmp_path / "samples"]
    cli(*sample, "--resolution", "13x30")
    assert Image.open(tmp_path / "samples" / "000000.png").size == (30, 13)
    assert "differ in resolution" in cli_error(*sample)
    assert "smaller than 8x8" in cli_error(*sample, "--resolution", 4)


@given(st.integers(8, 40), st.integers(6, 40), st.booleans())
def test_tiling_changes_nothing_where_pixels_are_independent(height, width, learned):
    class Pointwise(torch.nn.Module):
        def forward(self, x, index):
            assert x.shape[2:] == (8, 6) or x is xt
            output = x.sin() * index.view(-1, 1, 1, 1) / 1000
            return torch.cat([output, x.cos()], 1) if learned else output

    denoiser = Denoiser(Pointwise(), Process(variance_type="learned_range" if learned else "fixed_small"))
    xt, t = torch.randn(2, 3, height, width), torch.tensor([100, 500])
    torch.testing.assert_close(Tiling(denoiser, (3, 8, 6))(xt, t), denoiser(xt, t))


def test_a_larger_picture_has_the_datas_distribution():
    drawn = exact_pipeline(0.2, 0.2)(2, seed(), 20, "pt", height=50, width=61).images * 2 - 1
    assert drawn.shape == (2, 3, 50, 61)
    assert (float(drawn.mean()), float(drawn.std())) == pytest.approx((0.2, 0.2), abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize("channels", [2, 4, 5])
def test_any_number_of_channels_goes_through_every_job(cli, cli_error, extractor, tmp_path, channels):
    scans = (random_images(120, (8, 8, channels)) * 4.0 - 200).astype(np.float32)
    np.save(data := tmp_path / "scans.npy", scans)
    cli(*TRAIN, "--dataset", data, "--output-dir", run := tmp_path / "run", "--eval-every", 2, "--window", "-200,820")
    assert Image.open(next((run / "previews").iterdir())).mode == "RGB"
    sample = ["sample", run, "--steps", 2, "--num-images", 11, "--output-dir"]
    cli(*sample, tmp_path / "tiff")
    cli(*sample, tmp_path / "npz", "--format", "npz")
    drawn = np.load(tmp_path / "npz" / "samples.npz")["arr_0"]
    assert drawn.shape == (11, 8, 8, channels) and np.array_equal(pixels(load(tmp_path / "tiff").train), drawn)
    assert json.loads(cli("evaluate", tmp_path / "tiff", "--extractor", extractor, "--json"))["num_images"] == 11
    assert json.loads(cli("likelihood", run, "--evaluations", 2, "--json"))["num_images"] == 6
    pipe = DDPMPaperPipeline.from_pretrained(run)
    write_card(pipe, pipe.record, tmp_path / "card", "org/name")
    card = (tmp_path / "card" / "README.md").read_text()
    assert 'output_type="np"' in card and "200 and 820" in card

    tifffile.imwrite(tmp_path / "scan.tif", scans[0] + 0.25, photometric="minisblack", planarconfig="contig")
    Image.fromarray(mask := np.arange(64).reshape(8, 8) < 16).save(tmp_path / "mask.png")
    inpaint = [
        "inpaint",
        run,
        "--image",
        tmp_path / "scan.tif",
        "--mask",
        tmp_path / "mask.png",
        "--steps",
        3,
        "--output",
    ]
    assert ".tif" in cli_error(*inpaint, tmp_path / "out.png")
    cli(*inpaint, tmp_path / "out.tif")
    result = tifffile.imread(tmp_path / "out.tif")
    assert np.array_equal(result[~mask], scans[0][~mask] + 0.25) and not ((result[mask] + 200) % 4).any()


@pytest.mark.slow
def test_patches_of_many_channels_on_a_gpu(gpu, cli, tmp_path):
    np.save(tmp_path / "a.npy", random_images(4, (20, 20, 5)))
    options = ["--crop", "random", "--resolution", 8, "--eval-every", 2]
    cli(*TRAIN, "--dataset", tmp_path / "a.npy", "--output-dir", tmp_path / "run", *options)
    cli(
        "sample",
        tmp_path / "run",
        "--steps",
        2,
        "--resolution",
        13,
        "--num-images",
        1,
        "--output-dir",
        tmp_path / "out",
    )
    assert tifffile.imread(tmp_path / "out" / "000000.tif").shape == (13, 13, 5)
