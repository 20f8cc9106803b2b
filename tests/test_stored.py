"""What each released format version stored still opens whole. The numbers are from the release that wrote it."""

import json
import shutil

import misread_datasets
import numpy as np
import pytest
import tifffile
from diffusers import DiffusionPipeline
from helpers import ROOT, contents, load, pixels, quiet, seed, write_images
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from test_custom import Plain, absolute_error

import ddpm_hf
from ddpm_hf import DDPMPaperPipeline
from ddpm_hf.config.settings import DataSettings
from ddpm_hf.data import load_training_data
from ddpm_hf.storage.checkpoints import _checksum
from ddpm_hf.storage.identity import weights_id


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests" / "stored", tmp_path / "stored")


@pytest.mark.parametrize(
    ("version", "losses"), [("v1", [1.029565, 0.948972]), ("v2", [1.012392, 0.92986]), ("v3", [1.101767, 1.046372])]
)
def test_a_run_opens_and_goes_on(cli, stored, caplog, version, losses):
    run = stored / version / "run"
    pipe = DDPMPaperPipeline.from_pretrained(run)
    assert pipe.class_names == ["cat", "dog"] and pipe.record.training["steps"] == 2
    ddpm_hf.train(stored / version / "images.npz", output_dir=run, resume=True, max_steps=4, keep_checkpoints=1)
    log = [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
    assert [entry["loss"] for entry in log if "loss" in entry][2:] == pytest.approx(losses, abs=2e-5)
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-000000004.safetensors"]
    assert "max_steps: 4" in (run / "settings.yaml").read_text() and "misread" not in caplog.text
    assert "the model was trained on" in cli("likelihood", run, "--split", "train")


def test_a_version_1_run_finds_its_data_from_any_folder(cli, stored):
    run = stored / "v1" / "run"
    assert "6 images of a local dataset (train: the model was trained on 6 of them)" in cli("likelihood", run)
    cli("train", "--output-dir", run, "--resume", "--max-steps", 3)
    assert DDPMPaperPipeline.from_pretrained(run).record.training["steps"] == 3


@pytest.mark.parametrize(
    "flag",
    ["--log-snr-mean=0", "--decay-after=1000", "--weight-decay=0.05", "--autoguidance-scale=2", "--augment=turns"],
)
def test_a_version_1_run_keeps_its_own_recipe(cli_error, stored, flag):
    assert "would spoil" in cli_error("train", "--output-dir", stored / "v1" / "run", "--resume", flag)


def test_a_version_1_checkpoint_serves_as_a_model(stored):
    run = stored / "v1" / "run"
    record = DDPMPaperPipeline.from_pretrained(run / "checkpoints" / "step-000000002.safetensors").record
    assert record == DDPMPaperPipeline.from_pretrained(run).record


def test_version_1_fits_and_scores_hold(stored, tmp_path):
    DDPMPaperPipeline.from_pretrained(stored / "v1" / "measured").save_pretrained(tmp_path / "again")
    images = np.load(stored / "v1" / "images.npz")["images"]
    for folder in (stored / "v1" / "measured", tmp_path / "again"):
        pipe = quiet(DDPMPaperPipeline.from_pretrained(folder))
        assert pipe.bits_per_dim(images, seed(), variance="fitted").mean == pytest.approx(16.01739, rel=1e-4)
        assert float(pipe(1, seed(), None, "pt", sampler="fitted").images.mean()) == pytest.approx(0.4792, abs=1e-3)
        assert set(pipe.record.scores) == {"likelihood", "quality"}


def test_a_version_1_verdict_stands_until_the_model_is_evaluated_again(cli, cli_error, hub, stored, dataset, extractor):
    model = stored / "v1" / "measured"
    assert "--allow-memorised" in cli_error("push", model, "org/model", "--public", "--dataset", dataset)
    cli("evaluate", model, "--dataset", dataset, "--num-images", 11, "--steps", 2, "--extractor", extractor)
    cli("push", model, "org/model", "--public")


def test_version_1_fits_come_through_stock_diffusers(stored):
    pipe = DDPMPaperPipeline.from_pipe(DiffusionPipeline.from_pretrained(stored / "v1" / "measured"))
    images = np.load(stored / "v1" / "images.npz")["images"]
    assert pipe.bits_per_dim(images, seed(), variance="fitted").mean == pytest.approx(16.01739, rel=1e-4)


def test_a_version_1_record_knows_its_data_without_the_settings(cli, cli_error, stored, dataset):
    run = stored / "v1" / "run"
    (run / "settings.yaml").unlink()
    assert "--dataset" in cli_error("likelihood", run)
    assert "trained on 6 of them" in cli("likelihood", run, "--dataset", stored / "v1" / "images.npz")
    assert "not those" in cli_error("likelihood", run, "--dataset", dataset, "--split", "held-out")


def test_a_version_2_record_is_whole(stored):
    record = DDPMPaperPipeline.from_pretrained(stored / "v2" / "run").record
    assert record.data.source.background == "black" and record.scores["quality"]["num_images"] == 12
    assert (record.verdict.memorised, record.verdict.samples) == (False, 12)


@pytest.mark.parametrize("place", [".", "best", "checkpoints/step-000000002.safetensors"])
def test_a_version_2_model_has_its_guide(stored, place):
    pipe = DDPMPaperPipeline.from_pretrained(stored / "v2" / "run" / place)
    assert pipe.autoguidance_scale == 2 and weights_id(pipe.guide).startswith("9416906c")


@pytest.mark.parametrize(("version", "model"), [("v1", "measured"), ("v2", "run"), ("v3", "run")])
def test_a_folder_of_samples_carries_on_and_is_overwritten(cli, stored, version, model):
    folder = stored / version / "samples"
    write_images(folder, ["000100.png"])
    before = contents(folder)
    command = ["sample", stored / version / model, "--steps", 2, "--precision", "fp32", "--output-dir", folder]
    cli(*command, "--num-images", 3)
    assert contents(folder)["000001.png"] == before["000001.png"] and (folder / "000002.png").exists()
    cli(*command, "--num-images", 1, "--seed", 1, "--overwrite")
    assert sorted(path.name for path in folder.glob("*.png")) == ["000000.png", "000100.png", "grid.png"]


def test_a_run_with_its_own_network_and_loss_opens_and_goes_on(stored):
    run, losses = stored / "v2" / "own", []
    assert DDPMPaperPipeline.from_pretrained(run, network=Plain()).record.training["steps"] == 2
    own = {"network": Plain(), "loss": absolute_error, "callback": lambda pipe, step, loss: losses.append(loss)}
    ddpm_hf.train(stored / "v2" / "images.npz", output_dir=run, resume=True, max_steps=4, **own)
    assert losses == pytest.approx([0.66038, 0.583177], abs=2e-5)


def test_a_version_2_run_on_pairs_translates_and_goes_on(stored):
    run, losses = stored / "v2" / "pairs", []
    assert DDPMPaperPipeline.from_pretrained(run).translate(np.zeros((5, 6), np.uint8)).images[0].size == (12, 10)
    options = {"resume": True, "max_steps": 4, "callback": lambda pipe, step, loss: losses.append(loss)}
    ddpm_hf.train(stored / "v2" / "images.npz", output_dir=run, **options)
    assert losses == pytest.approx([1.107705, 1.022599], abs=2e-5)


@pytest.mark.parametrize(
    ("name", "write_dataset", "expected_losses"),
    [
        ("masks", misread_datasets.write_masks_and_stack, [1.080981, 1.024207]),
        ("label-pairs", misread_datasets.write_label_pairs, [1.095735, 1.024081]),
    ],
)
def test_a_version_2_run_resumes_with_its_misread_data_and_says_so(
    stored, caplog, name, write_dataset, expected_losses
):
    losses = []
    options = {"resume": True, "max_steps": 4, "callback": lambda pipe, step, loss: losses.append(loss)}
    ddpm_hf.train(**write_dataset(stored / "data"), output_dir=stored / "v2" / name, **options)
    assert losses == pytest.approx(expected_losses, abs=2e-5)
    assert "misread" in caplog.text


@pytest.mark.parametrize(
    ("write_dataset", "expected_digest"),
    [
        (misread_datasets.write_12_bit_jpeg_2000, "73fdd31191672464"),
        (misread_datasets.write_label_targets, "63b3d326c98ed267"),
        (misread_datasets.write_named_array, "29f5adc257e0f706"),
        (misread_datasets.write_signed_labels, "eb6ff075d44f28e0"),
        (misread_datasets.write_sprites, "b0e2946e49b34add"),
        (misread_datasets.write_untagged_no_data, "6b4e3115e1a06888"),
    ],
)
def test_version_2_rules_give_the_data_of_that_release(tmp_path, write_dataset, expected_digest):
    settings = write_dataset(tmp_path / "data")
    assert load(settings.pop("dataset"), **settings, data_rules=2).train.digest == expected_digest


def test_a_version_3_run_on_label_maps_keeps_its_labels(stored):
    run, losses = stored / "v3" / "label-pairs", []
    assert DDPMPaperPipeline.from_pretrained(run).pairing.input_labels.values == [[0], [3]]
    options = {"resume": True, "max_steps": 4, "callback": lambda pipe, step, loss: losses.append(loss)}
    ddpm_hf.train(**misread_datasets.write_label_pairs(stored / "data"), output_dir=run, **options)
    assert losses == pytest.approx([1.095736, 1.024087], abs=2e-5)


def misread_scans(folder):
    """Version 1 trained on the test folder, scrambled the bands of some, and scaled all by one hot pixel."""
    scans = np.random.default_rng(0).integers(0, 1000, (120, 8, 8, 3), np.uint16)
    scans[1, 0, 0] = 4000
    for index, scan in enumerate(scans):
        path = folder / ("scans_test" if index % 4 else "scans_train") / f"{index:03d}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        if index % 2:
            tifffile.imwrite(path, scan, photometric="rgb")
        else:
            tifffile.imwrite(path, scan.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    return scans


@pytest.mark.slow
def test_a_version_1_run_keeps_its_scale_and_split_and_gets_the_right_pixels(cli, cli_error, stored, caplog):
    scans, run = misread_scans(stored / "scans"), stored / "v1" / "run"
    path = run / "checkpoints" / "step-000000002.safetensors"
    with safe_open(path, "pt") as file:
        progress = json.loads(file.metadata()["progress"]) | {"data": "517ab96e9195c10a"}
    text, tensors = json.dumps(progress), {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    save_file(tensors, path, {"format_version": "1", "progress": text, "checksum": _checksum(text, tensors)})
    resume = ["train", "--dataset", stored / "scans", "--output-dir", run, "--resume", "--max-steps"]
    cli(*resume, 3)
    assert "misread 60 image(s)" in caplog.text
    cli(*resume, 4)
    source = DDPMPaperPipeline.from_pretrained(run).record.data.source
    held_out = load_training_data(DataSettings(**source.model_dump())).held_out
    numbers = [int(name[-7:-4]) for name in held_out.names]
    assert numbers == [51, 59, 62, 65, 95, 100]
    assert np.array_equal(pixels(held_out), (scans[numbers] * (255 / 4095)).round())
    (stored / "scans" / "scans_test" / "002.tif").unlink()
    assert "cannot resume" in cli_error(*resume, 5)
