"""Learning to draw an image given another."""

import json

import numpy as np
import pytest
import tifffile
import torch
from diffusers import DDIMPipeline, DDPMPipeline, DiffusionPipeline
from helpers import TRAIN, assert_same_weights, load, pixels, random_images, seed, stock_unet
from huggingface_hub import ModelCard
from PIL import Image
from test_formats import DISPLAY_P3, profile_with

import ddpm_hf
from ddpm_hf import Condition, DDPMPaperPipeline, Process, UserError
from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.runtime.team import Team
from ddpm_hf.training.batches import Batches

QUICK = {"max_steps": 2, "batch_size": 2, "num_train_timesteps": 30, "eval_every": 0}


def write_pairs(root, names, shape=(8, 8, 3), make=lambda image: 255 - image, suffix=".png"):
    images = random_images(len(names), shape)
    for name, image in zip(names, images, strict=True):
        for path, values in (
            (root / "images" / f"{name}.png", image),
            (root / "inputs" / (name + suffix), make(image)),
        ):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(path)
    return images


def flags(root):
    return ["--dataset", root / "images", "--input-dataset", root / "inputs", "--output-dir", root / "run"]


def load_pairs(root, **settings):
    return load(root / "images", input_dataset=root / "inputs", **settings)


@pytest.mark.parametrize("crop", ["center", "random"])
def test_crops_flips_and_splits_keep_pairs_together(tmp_path, crop):
    write_pairs(tmp_path, list(map(str, range(110))), (8, 8, 3) if crop == "center" else (13, 20, 3), suffix=".bmp")
    (tmp_path / "inputs" / "0.bmp").rename(tmp_path / "inputs" / "0.TIF")
    Image.new("RGB", (20, 13)).save(tmp_path / "inputs" / "-spare.png")
    data = load_pairs(tmp_path, crop=crop, resolution=8)
    assert "-spare.png" in " ".join(data.describe())
    assert torch.equal(data.held_out.inputs[:], 255 - data.held_out[:])
    settings = TrainSettings(augment="hflip,turns", gradient_accumulation_steps=2)
    for batch in Batches(data.train, Process(), settings, Team(torch.device("cpu"))).draw(3):
        torch.testing.assert_close(batch.condition.inputs["input_image"], -batch.x0)


def test_splits_match_within_themselves(tmp_path):
    write_pairs(tmp_path, ["train/1", "train/2", "val/1", "val/2"])
    for part in load_pairs(tmp_path):
        assert len(part) == 2 and torch.equal(part.inputs[:], 255 - part[:])


def test_a_name_in_another_folder_or_split_is_not_taken_for_the_input(tmp_path):
    write_pairs(tmp_path / "a", ["p1/5", "p2/6"])
    (tmp_path / "a/inputs/p2").rename(tmp_path / "a/inputs/p3")
    with pytest.raises(UserError, match=r"no input of the same name: p2/6"):
        load_pairs(tmp_path / "a")
    write_pairs(tmp_path, ["train/1", "val/1"])
    with pytest.raises(UserError, match="Two splits"):
        load(tmp_path / "images", input_dataset=tmp_path / "inputs" / "train")


def test_what_does_not_pair_up_is_named(tmp_path):
    write_pairs(tmp_path, ["a", "b", "c"])
    (tmp_path / "inputs" / "b.png").rename(tmp_path / "inputs" / "b_copy.png")
    with pytest.raises(UserError, match=r"no input of the same name: b\.png"):
        load_pairs(tmp_path)
    assert load_pairs(tmp_path, skip_unreadable=True).train.names == ["a.png", "c.png"]
    Image.new("RGB", (16, 8)).save(tmp_path / "inputs" / "b.png")
    with pytest.raises(UserError, match=r"b\.png is 8x8 and its input is 8x16"):
        load_pairs(tmp_path)
    (tmp_path / "inputs" / "b.png").rename(tmp_path / "inputs" / "b.bmp")
    Image.new("RGB", (8, 8)).save(tmp_path / "inputs" / "b.jpg")
    with pytest.raises(UserError, match=r"b\.bmp or b\.jpg"):
        load_pairs(tmp_path)
    with pytest.raises(UserError, match="side by side"):
        load(tmp_path, input_dataset=tmp_path / "inputs")


def test_made_inputs_are_pillows(tmp_path):
    image = Image.fromarray(write_pairs(tmp_path, ["a"], (16, 24, 3))[0])
    grey, blurred = (load(tmp_path / "images", input_from=way).train.inputs for way in ("grey", "downscale:4"))
    assert np.array_equal(pixels(grey)[0, ..., 0], image.convert("L"))
    assert np.array_equal(pixels(blurred)[0], image.resize((6, 4), Image.BICUBIC).resize((24, 16), Image.LANCZOS))


def test_arrays_pair_by_row(tmp_path):
    images = random_images(5)
    np.savez(tmp_path / "both.npz", photos=images, masks=images[..., 0])
    np.save(tmp_path / "fewer.npy", images[1:])
    train = load(tmp_path / "both.npz", input_column="masks").train
    assert np.array_equal(pixels(train), images) and np.array_equal(pixels(train.inputs), images[..., :1])
    with pytest.raises(UserError, match="Set --input-column"):
        load(tmp_path / "both.npz", input_column="mask")
    with pytest.raises(UserError, match="4 inputs for 5 images"):
        load(tmp_path / "both.npz", image_column="photos", input_dataset=tmp_path / "fewer.npy")


INPUTS = {
    "labels": lambda image: image[..., 0] // 100,
    "smaller": lambda image: image[::2, ::2],
    "deep": lambda image: image[..., 0].astype(np.uint16) * 9 + 1000,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize(("crop", "side"), [("center", 8), ("center", 16), ("random", 8)])
def test_translating_shows_the_network_what_training_did(tmp_path, kind, crop, side):
    write_pairs(tmp_path, ["a", "b"], (16, 16, 3), INPUTS[kind])
    options = {"input_dataset": tmp_path / "inputs", "crop": crop, "resolution": side}
    pipe = ddpm_hf.train(tmp_path / "images", output_dir=tmp_path / "run", **options, **QUICK)
    in_training = load(tmp_path / "images", **options).train.inputs[:1]
    shown = []
    pipe.unet.register_forward_pre_hook(lambda _, arguments: shown.append(arguments[0][0, 3:]))
    (result,) = pipe.translate(tmp_path / "inputs" / "a.png", num_inference_steps=1).images
    torch.testing.assert_close(shown[0], in_training[0] / 127.5 - 1)
    assert in_training.max() > 100
    assert result.size == ((8, 8) if (kind, crop, side) == ("smaller", "center", 8) else (16, 16))


def test_scans_in_the_same_units_share_a_window(cli, tmp_path):
    for folder, offset in (("images", 0), ("inputs", 30)):
        (tmp_path / folder).mkdir()
        tifffile.imwrite(tmp_path / folder / "a.tif", random_images(1, (8, 8))[0].astype(np.int16) * 8 - 1000 + offset)
    cli(*TRAIN, *flags(tmp_path), "--window=-160,240")
    assert DDPMPaperPipeline.from_pretrained(tmp_path / "run").pairing.window == "-160,240"
    cli("translate", tmp_path / "run", "--image", tmp_path / "inputs", "--output", tmp_path / "out", "--steps", 2)
    result = tifffile.imread(tmp_path / "out" / "a.tif")
    scan = tifffile.imread(tmp_path / "inputs" / "a.tif")
    is_bone_or_air, drawn = np.abs(scan) > 400, result[np.abs(scan) < 160]
    assert result.dtype == np.int16 and -160 <= drawn.min() < drawn.max() <= 240
    assert np.array_equal(result[is_bone_or_air], scan[is_bone_or_air])


@pytest.mark.slow
def test_a_model_learns_from_its_input(tmp_path):
    shades = random_images(130, (2, 2)).repeat(4, 1).repeat(4, 2)
    rows = [{"photo": 255 - shade, "negative": shade} for shade in shades]
    pipe = ddpm_hf.train(rows[:120], input_column="negative", output_dir=tmp_path, max_steps=150, eval_every=150)
    large = np.block([[shades[120], shades[121]], [shades[122], shades[123]]])
    (drawn,) = pipe.translate(large, num_samples=0, generator=seed()).images
    assert np.abs(np.asarray(drawn, int) - (255 - large)).mean() < 20
    logged = json.loads((tmp_path / "log.jsonl").read_text().splitlines()[-1])
    assert logged["held_out_psnr"] > 22 and logged["held_out_ssim"] > 0.8
    right, wrong = (
        pipe.bits_per_dim(255 - shades[120:], seed(), inputs=given) for given in (shades[120:], shades[:10])
    )
    assert right.mean < wrong.mean - 0.1


@pytest.mark.slow
def test_a_run_on_pairs_from_start_to_card(cli, cli_error, hub, tmp_path):
    write_pairs(tmp_path, list(map(str, range(104))), make=lambda image: image[..., 0])
    run = tmp_path / "run"
    cli(*TRAIN, *flags(tmp_path), "--eval-every", 2, "--max-steps", 4)
    held_out = load_pairs(tmp_path).held_out
    preview = np.asarray(Image.open(max((run / "previews").glob("*.png"))))
    assert np.array_equal(preview[2:10, 2:10, :1], pixels(held_out.inputs)[0])
    assert np.array_equal(preview[2:10, 22:30], pixels(held_out)[0])

    report = json.loads(cli("likelihood", run, "--evaluations", 2, "--json"))
    assert report["num_images"] == 5 and "given the input" in report["methods"]["bits_per_dim"]
    assert "--input-dataset" in cli_error("likelihood", run, "--dataset", tmp_path / "inputs")
    for command in (["sample", run, "--output-dir", tmp_path / "s"], ["denoise", run, "--image", tmp_path / "inputs"]):
        assert "translate" in cli_error(*command)

    cli("push", run, "org/pairs")
    files = hub.files("org/pairs")
    card = ModelCard(files["README.md"].decode())
    assert [name for name in files if name.endswith(".png")] == ["loss.png"]
    assert card.data.pipeline_tag == "image-to-image" and "| PSNR |" in card.text and "pipe.translate(" in card.text
    assert str(tmp_path) not in b"".join(files.values()).decode(errors="ignore")
    assert DDPMPaperPipeline.from_pretrained("org/pairs").translate(np.zeros((9, 20), np.uint8))[0][0].size == (20, 9)


@pytest.mark.slow
def test_a_run_on_pairs_resumes_exactly_and_only_with_its_inputs(cli, cli_error, tmp_path):
    write_pairs(tmp_path, ["a", "b", "c"])
    cli(*TRAIN, *flags(tmp_path))
    resume = ["train", "--output-dir", tmp_path / "run", "--resume", "--max-steps"]
    cli(*resume, 4)
    cli(*TRAIN, *flags(tmp_path), "--output-dir", tmp_path / "whole", "--max-steps", 4)
    assert_same_weights(tmp_path / "run", tmp_path / "whole")
    Image.new("RGB", (8, 8)).save(tmp_path / "inputs" / "a.png")
    assert "not the run's" in cli_error(*resume, 5)


@pytest.mark.slow
def test_plain_diffusers_fails_even_where_the_shapes_would_broadcast(tmp_path):
    ddpm_hf.train(random_images(4, (8, 8)), input_from="downscale:2", output_dir=tmp_path, **QUICK)
    with pytest.raises(AttributeError, match="DDPMPaperPipeline"):
        DiffusionPipeline.from_pretrained(tmp_path)
    for stock in (DDPMPipeline, DDIMPipeline):
        with pytest.raises(TypeError):
            stock.from_pretrained(tmp_path)(num_inference_steps=2)
    (checkpoint,) = (tmp_path / "checkpoints").iterdir()
    assert DDPMPaperPipeline.from_pretrained(checkpoint).translate(np.zeros((5, 7), np.uint8))[0][0].size == (14, 10)


@pytest.mark.slow
def test_fine_tuning_starts_as_the_unconditional_model(model, tmp_path):
    options = {"max_steps": 1, "learning_rate": 1e-12, "eval_every": 0, "precision": "fp32"}
    tuned = ddpm_hf.train(random_images(4), init_from=model, input_from="grey", output_dir=tmp_path / "a", **options)
    xt, given = torch.randn(2, 3, 8, 8), Condition.of_input(torch.randn(2, 1, 8, 8))
    expected = DDPMPaperPipeline.from_pretrained(model).denoiser().for_inference()(xt, 9).x0
    torch.testing.assert_close(tuned.denoiser().for_inference()(xt, 9, given).x0, expected, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="takes an input of 1 channel"):
        ddpm_hf.train(random_images(4), init_from=tmp_path / "a", output_dir=tmp_path / "b", **options)
    again = ddpm_hf.train(
        random_images(4), init_from=tmp_path / "a", input_from="grey", output_dir=tmp_path / "c", **options
    )
    assert again.image_shape == (3, 8, 8) and again.bits_per_dim(random_images(1), num_evaluations=2).mean > 0


@pytest.mark.slow
def test_a_network_of_ones_own_gets_the_input_as_further_channels(tmp_path):
    ddpm_hf.train(random_images(4), network=stock_unet(in_channels=4), input_from="grey", output_dir=tmp_path, **QUICK)
    assert DDPMPaperPipeline.from_pretrained(tmp_path).translate(np.zeros((8, 8), np.uint8))[0][0].mode == "RGB"


def test_a_translation_is_in_srgb_whatever_its_input_was(tmp_path):
    pipe = ddpm_hf.train(random_images(4), input_from="downscale:2", output_dir=tmp_path, **QUICK)
    picture = Image.fromarray(random_images(1)[0])
    picture.info["icc_profile"] = profile_with(DISPLAY_P3)
    assert "icc_profile" not in pipe.translate(picture).images[0].info


@pytest.mark.slow
def test_pairs_on_a_gpu(gpu, cli, dataset, tmp_path):
    cli(
        *TRAIN, "--dataset", dataset, "--input-from", "downscale:2", "--eval-every", 2, "--output-dir", tmp_path / "run"
    )
    Image.fromarray(random_images(1, (7, 9, 3))[0]).save(tmp_path / "in.png")
    cli("translate", tmp_path / "run", "--image", tmp_path / "in.png", "--output", tmp_path / "out.png")
    assert Image.open(tmp_path / "out.png").size == (18, 14)
