import csv
import json
import shutil

import numpy as np
import pytest
from helpers import python, quiet, random_images, write_images
from PIL import Image
from scipy.spatial import KDTree

from ddpm_hf import DDPMPaperPipeline
from ddpm_hf.generation import Drawing
from ddpm_hf.runtime.seeds import derive_generator, image_generators


def samples(folder):
    return np.stack([Image.open(path) for path in sorted(folder.glob("0*.png"))]).astype(int)


def test_help_does_not_import_torch():
    done = python("-X", "importtime", "-m", "ddpm_hf", "train", "--help")
    assert "--max-steps" in done.stdout and " torch" not in done.stderr


@pytest.mark.slow
def test_sampling_imports_neither_datasets_nor_matplotlib_and_exits_quietly(model, tmp_path):
    done = python("-X", "importtime", "-m", "ddpm_hf", "sample", model, "--steps", "2", "--output-dir", tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torch.nn" in imported and imported.isdisjoint({"datasets.load", "matplotlib.axes"})
    assert "leaked" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--max-steps", "0"], "--max-steps"),
        (["train", "--preset", "huge"], "tiny"),
        (["train", "--resolution", "big"], "HEIGHTxWIDTH"),
        (["train", "--epochs", "3"], "--epochs"),
        (["train", "--dataset", "/no/such/folder"], "There is no /no/such/folder"),
        (["train", "--device", "tpu"], "no device"),
        (["train", "--config", "none.yaml"], "none.yaml"),
        (["sample"], "MODEL"),
        (["sample", "./nothing"], "no saved pipeline"),
        (["figure", "forward"], "--model"),
        (["figure", "schedule", "--steps", "3"], "--steps has no effect"),
        (["paint"], "invalid choice"),
    ],
)
def test_mistakes_get_short_errors(cli_error, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in cli_error(*arguments)


@pytest.mark.parametrize("sampler", ["fast", "ancestral"])
def test_an_image_depends_on_the_seed_and_its_index_alone(cli, model, tmp_path, sampler):
    options = ["sample", model, "--steps", 4, "--sampler", sampler, "--precision", "fp32"]
    cli(*options, "--num-images", 5, "--batch-size", 2, "--output-dir", tmp_path / "a")
    cli(*options, "--num-images", 3, "--format", "npz", "--output-dir", tmp_path / "b")
    cli(*options, "--num-images", 5, "--format", "npz", "--output-dir", tmp_path / "b")
    cli(*options, "--num-images", 1, "--seed", 1, "--output-dir", tmp_path / "c")
    first = samples(tmp_path / "a")
    assert np.abs(first - np.load(tmp_path / "b" / "samples.npz")["arr_0"]).max() <= 1
    assert all(np.abs(image - samples(tmp_path / "c")).mean() > 10 for image in first)
    assert Image.open(tmp_path / "a" / "grid.png").size == (32, 22)


@pytest.mark.parametrize("form", ["png", "npz"])
def test_sampling_carries_on_after_an_interruption(cli, model, tmp_path, monkeypatch, form):
    options, draw, asked = (
        ["sample", model, "--steps", 2, "--num-images", 6, "--batch-size", 2, "--format", form],
        Drawing.batches,
        [],
    )

    def interrupted(drawing, indices, count):
        asked.append(list(indices))
        for batch in draw(drawing, asked[-1], count):
            yield batch
            if len(asked) == 1:
                raise KeyboardInterrupt

    monkeypatch.setattr(Drawing, "batches", interrupted)
    with pytest.raises(SystemExit):
        cli(*options, "--output-dir", tmp_path)
    cli(*options, "--output-dir", tmp_path)
    assert asked[1] == [2, 3, 4, 5]
    assert len(samples(tmp_path) if form == "png" else np.load(tmp_path / "samples.npz")["arr_0"]) == 6


def test_other_results_are_never_overwritten_silently(cli, cli_error, model, tmp_path):
    options = ["sample", model, "--steps", 2, "--output-dir", tmp_path]
    write_images(tmp_path, ["000000.png", "mine.png"])
    assert "already holds 000000.png" in cli_error(*options)
    assert "already holds 000000.png" in cli_error(*options, "--overwrite")
    (tmp_path / "000000.png").unlink()
    cli(*options, "--num-images", 3)
    assert "no classes" in cli_error(*options, "--overwrite", "--class-label", "cat") and len(samples(tmp_path)) == 3
    assert "differ in seed" in cli_error(*options, "--seed", 1)
    cli(*options, "--num-images", 2, "--seed", 1, "--overwrite")
    assert len(samples(tmp_path)) == 2 and (tmp_path / "mine.png").exists()


def test_no_two_of_50000_images_share_their_noise():
    assert len({generator.initial_seed() % 2**32 for generator in image_generators(1, range(50_000))}) == 50_000


def test_likelihood(cli, model, tmp_path):
    folder, images = (
        shutil.copytree(model, tmp_path / "model"),
        write_images(tmp_path / "data", ["=a.png", "b.png", "c.png"]),
    )
    options = ["likelihood", folder, "--dataset", tmp_path / "data", "--max-images", 2]
    report = json.loads(cli(*options, "--json", "--csv", tmp_path / "scores.csv"))
    expected = DDPMPaperPipeline.from_pretrained(folder).bits_per_dim(images[:2], derive_generator(0))
    assert [report[key] for key in ("bits_per_dim", "standard_error", "num_images")] == pytest.approx(
        [expected.mean, expected.standard_error, 2], rel=1e-3
    )
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert [row["image"] for row in rows] == ["./=a.png", "b.png"]
    assert [float(row["bits_per_dim"]) for row in rows] == pytest.approx(expected.total.tolist(), rel=1e-4)
    cli("fit-variance", folder, "--dataset", tmp_path / "data")
    assert "variance fitted" in cli(*options, "--variance", "fitted")
    write_images(tmp_path / "large", ["a.png"], (9, 9))
    assert "resized" in cli("likelihood", folder, "--dataset", tmp_path / "large")


def test_inpaint(cli, cli_error, model, tmp_path):
    (image,), mask = write_images(tmp_path, ["in.png"]), np.arange(64).reshape(8, 8) < 24
    Image.fromarray(mask).save(tmp_path / "mask.png")
    options = ["inpaint", model, "--image", tmp_path / "in.png", "--mask", tmp_path / "mask.png", "--steps", 4]
    cli(*options, "--output", tmp_path / "out.png")
    assert np.array_equal((np.asarray(Image.open(tmp_path / "out.png")) != image).any(2), mask)
    assert "exists" in cli_error(*options, "--output", tmp_path / "in.png")
    Image.fromarray(random_images(1, (9, 9))[0]).save(tmp_path / "mask.png")
    assert "9x9" in cli_error(*options, "--output", tmp_path / "other.png")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["schedule", "loss-weights", "bound", "rate-distortion"])
def test_charts_come_with_their_numbers(cli, model, dataset, tmp_path, name):
    data = [] if name in ("schedule", "loss-weights") else ["--dataset", dataset]
    cli("figure", name, "--model", model, *data, "--output", tmp_path / "f.png")
    rows = list(csv.DictReader((tmp_path / "f.csv").read_text().splitlines()))
    assert [int(row["t"]) for row in rows] == list(range(1, 41)) and Image.open(tmp_path / "f.png").width > 400


@pytest.mark.parametrize("name", ["forward", "progressive", "shared-latent", "interpolate"])
def test_panels_show_the_images_that_python_gives(cli, model, tmp_path, name):
    first, second = write_images(tmp_path, ["a.png", "b.png"])
    pipe, generator = quiet(DDPMPaperPipeline.from_pretrained(model)), derive_generator(0)
    chain, flags = {"num_inference_steps": 5, "generator": generator}, ["--steps", 5, "--precision", "fp32"]
    picture = ["--image", tmp_path / "a.png", "--times", "0,5"]
    options, expected = {
        "forward": (picture, lambda: pipe.forward_process(first, [0, 5], generator)),
        "progressive": (flags, lambda: pipe.progressive(3, **chain)),
        "shared-latent": (picture + flags, lambda: pipe.shared_latent(first, [0, 5], **chain)),
        "interpolate": (
            [*picture, *flags, "--other-image", tmp_path / "b.png"],
            lambda: pipe.interpolate(first, second, [0, 5], **chain),
        ),
    }[name]
    cli("figure", name, "--model", model, "--output", tmp_path / "f.png", *options)
    page = np.asarray(Image.open(tmp_path / "f.png").convert("RGB"), int)
    colours = KDTree(np.unique(page.reshape(-1, 3), axis=0))
    # Cells are enlarged without blending, so each pixel of each image is somewhere on the page.
    assert colours.query(np.stack(expected().images).reshape(-1, 3), p=np.inf)[0].max() <= 1
    assert name != "progressive" or Image.open(tmp_path / "f.gif").n_frames == 5


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("unet/config.json", {"act_fn": "foo"}),
        ("unet/config.json", {"block_out_channels": [16, 16]}),
        ("model_index.json", {"unet": ["diffusers", "Foo"]}),
        ("scheduler/scheduler_config.json", {"trained_betas": ["a"]}),
        ("scheduler/scheduler_config.json", {"beta_schedule": "foo"}),
    ],
)
def test_a_damaged_config_is_named(cli_error, model, tmp_path, name, change):
    path = shutil.copytree(model, tmp_path / "model") / name
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert "damaged" in cli_error("sample", tmp_path / "model", "--output-dir", tmp_path / "samples")


def test_a_damaged_saved_dataset_and_a_bad_repository_name_are_named(cli_error, model, hub, tmp_path):
    (tmp_path / "dataset_dict.json").write_text("{")
    assert "damaged" in cli_error("inspect", "--dataset", tmp_path)
    assert "a b/c/d" in cli_error("push", model, "a b/c/d")
