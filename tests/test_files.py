"""Only files that we wrote are replaced or deleted, by one job at a time."""

import shutil
import threading
from pathlib import Path

import pytest
from helpers import TRAIN, assert_same_weights, contents, write_images
from PIL import Image
from safetensors import SafetensorError

from ddpm_hf import DDPMPaperPipeline
from ddpm_hf.config.settings import DataSettings
from ddpm_hf.data import load_images
from ddpm_hf.sampling.chain import Chain
from ddpm_hf.training.trainer import Trainer

WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture
def sample(model):
    return ["sample", model, "--steps", 2, "--num-images", 3, "--output-dir"]


def names(folder):
    return load_images(DataSettings(dataset=folder)).names


def test_overwrite_spares_photos_with_numbers_for_names(cli, sample, tmp_path):
    write_images(tmp_path, ["20240100.png", "240101.png", "000007.png"])
    photos = contents(tmp_path)
    for seed in (0, 1):
        cli(*sample, tmp_path, "--overwrite", "--seed", seed)
    assert photos.items() < contents(tmp_path).items()


def test_a_sample_that_the_user_has_changed_is_theirs(cli, cli_error, sample, tmp_path):
    cli(*sample, tmp_path)
    Image.new("RGB", (8, 8), "red").save(tmp_path / "000002.png")
    assert "000002.png" in cli_error(*sample, tmp_path, "--overwrite")
    cli(*sample, tmp_path, "--overwrite", "--num-images", 1)
    assert sorted(path.name for path in tmp_path.glob("0*.png")) == ["000000.png", "000002.png"]


def test_a_sample_that_a_power_cut_emptied_is_drawn_again(cli, sample, tmp_path):
    cli(*sample, tmp_path)
    (tmp_path / "000001.png").write_bytes(b"")
    cli(*sample, tmp_path)
    assert Image.open(tmp_path / "000001.png").size == (8, 8)


@pytest.mark.parametrize("name", ["samples.json", "grid.png", "samples.npz", ".parts/000000.png"])
@pytest.mark.parametrize("overwrite", [[], ["--overwrite"]])
def test_sampling_stops_at_a_file_that_is_not_its_own(cli_error, sample, tmp_path, name, overwrite):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    assert name in cli_error(*sample, tmp_path, "--format", "npz", *overwrite)
    assert (tmp_path / name).read_text() == "{}"


def test_the_users_config_stays_as_they_wrote_it(cli, dataset, tmp_path):
    (tmp_path / "settings.yaml").write_text(text := "# Mine\nseed: 3\n")
    (tmp_path / ".staging").mkdir()
    (tmp_path / ".staging" / "mine.txt").touch()
    for _ in range(2):
        cli(*TRAIN, "--config", tmp_path / "settings.yaml", "--dataset", dataset, "--output-dir", tmp_path, "--resume")
    assert (tmp_path / "settings.yaml").read_text() == text and (tmp_path / ".staging" / "mine.txt").exists()


@pytest.mark.slow
def test_a_runs_settings_are_the_users_once_edited(cli, run):
    (run / "settings.yaml").write_text(text := (run / "settings.yaml").read_text() + "# Mine\n")
    cli("train", "--output-dir", run, "--resume", "--max-steps", 3)
    assert (run / "settings.yaml").read_text() == text


@pytest.mark.parametrize("name", ["log.jsonl", "loss.png", "record.json", "unet/config.json"])
def test_training_stops_at_a_file_that_is_not_its_own(cli_error, dataset, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text := '{"step": 7}\n')
    assert name in cli_error(*TRAIN, "--dataset", dataset, "--output-dir", tmp_path, "--resume")
    assert (tmp_path / name).read_text() == text


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--csv", "--preview", "--neighbors"])
def test_a_named_file_is_replaced_only_with_overwrite(cli, cli_error, run, extractor, tmp_path, flag):
    command, path = {
        "--csv": (["likelihood", run, "--evaluations", 1], tmp_path / "labels.csv"),
        "--preview": (["inspect"], tmp_path / "photo.png"),
        "--neighbors": (["evaluate", run, "--num-images", 11, "--extractor", extractor], tmp_path / "photo.png"),
    }[flag]
    path.write_text("mine")
    command += ["--dataset", tmp_path / "data", flag, path]
    assert "--overwrite" in cli_error(*command) and path.read_bytes() == b"mine"
    cli(*command, "--overwrite")
    assert len(path.read_bytes()) > 100


def test_overwrite_does_not_reach_a_table_that_was_not_named(cli, cli_error, tmp_path):
    (tmp_path / "labels.csv").write_text("mine")
    assert "labels.csv" in cli_error("figure", "schedule", "--output", tmp_path / "labels.png", "--overwrite")
    for _ in range(2):
        cli("figure", "schedule", "--output", tmp_path / "other.png", "--overwrite")


def test_a_picture_is_not_written_into_the_dataset(cli_error, run, tmp_path):
    data = tmp_path / "data"
    before = contents(data)
    assert "dataset" in cli_error("inspect", "--dataset", data, "--preview", data / "preview.png")
    assert "dataset" in cli_error("figure", "progressive", "--model", run, "--output", data / "new" / "figure.png")
    assert contents(data) == before


@pytest.mark.slow
def test_output_inside_a_dataset_adds_no_image_and_hides_none(cli, sample, tmp_path):
    write_images(tmp_path, real := ["cats/a.png", "dogs/b.png", "top.png"])
    cli(*sample, tmp_path)
    cli(*sample, tmp_path / "cats")
    cli(*TRAIN, "--dataset", tmp_path, "--output-dir", tmp_path / "dogs", "--eval-every", 1)
    assert names(tmp_path) == real


def test_a_folder_of_samples_alone_is_data(cli, sample, tmp_path):
    cli(*sample, tmp_path)
    assert names(tmp_path) == ["000000.png", "000001.png", "000002.png"]


def in_the_middle(monkeypatch, owner, name, action):
    """Do `action` in another thread, as another job would, the first time that the method is called."""
    original = getattr(owner, name)

    def interrupted(*arguments, **options):
        monkeypatch.setattr(owner, name, original)
        thread = threading.Thread(target=action)
        thread.start()
        thread.join()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["fit", "train"])
def test_a_fit_does_not_write_while_another_job_does(cli, cli_error, run, tmp_path, monkeypatch, first):
    fit, errors = ["fit-variance", run, "--dataset", tmp_path / "data"], []
    method = (DDPMPaperPipeline, "fit_variance") if first == "fit" else (Trainer, "advance")
    in_the_middle(monkeypatch, *method, lambda: errors.append(cli_error(*fit)))
    cli(*(fit if first == "fit" else ["train", "--output-dir", run, "--resume", "--max-steps", 3]))
    assert "Another job" in "".join(errors)


def test_nothing_is_written_in_the_hubs_cache(cli, cli_error, model, dataset, tmp_path):
    cached = shutil.copytree(model, tmp_path / "models--org--name" / "snapshots" / "abc")
    before = contents(cached)
    assert "cache" in cli_error("fit-variance", cached, "--dataset", dataset)
    cli("likelihood", cached, "--dataset", dataset, "--max-images", 1)
    assert contents(cached) == before


def test_saving_spares_a_record_that_is_not_ours(run, tmp_path):
    (tmp_path / "record.json").write_text("mine")
    with pytest.raises(ValueError, match=r"record\.json"):
        DDPMPaperPipeline.from_pretrained(run).save_pretrained(tmp_path)
    assert (tmp_path / "record.json").read_text() == "mine"


def test_saving_over_sharded_weights_loads_the_new_ones(pipe, tmp_path):
    pipe.save_pretrained(tmp_path / "over", max_shard_size="20KB")
    pipe.unet.conv_out.bias.data += 1
    pipe.save_pretrained(tmp_path / "over")
    assert DDPMPaperPipeline.from_pretrained(tmp_path / "over").record.weights == pipe.record.weights


@pytest.mark.slow
@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\x00{\n", b'{"format_version": 2, "weights": 3}\n'])
@pytest.mark.parametrize("name", [WEIGHTS, "unet/config.json", "model_index.json", "record.json", "log.jsonl"])
def test_resuming_mends_a_damaged_file(cli, run, tmp_path, name, content):
    sound = shutil.copytree(run, tmp_path / "sound")
    (run / name).write_bytes(content)
    cli("train", "--output-dir", run, "--resume")
    assert_same_weights(run, sound)
    assert DDPMPaperPipeline.from_pretrained(run).record.training["steps"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("content", ["", "[]", "{}", '{"format_version": 2, "weights": "a", "scores": 3}'])
def test_a_damaged_record_or_manifest_is_named(cli, cli_error, run, extractor, tmp_path, content):
    sample = ["sample", run, "--steps", 2, "--num-images", 1, "--output-dir", tmp_path / "s"]
    cli(*sample)
    (tmp_path / "s" / "samples.json").write_text(content)
    assert "samples.json is damaged" in cli_error(*sample)
    assert "samples.json is damaged" in cli_error("evaluate", tmp_path / "s", "--extractor", extractor)
    cli(*sample, "--overwrite")
    (run / "record.json").write_text(content)
    assert "record.json is damaged" in cli_error(*sample)


def test_a_full_disk_in_a_fit_names_the_folder(cli_error, model, dataset, tmp_path, monkeypatch):
    def fill(*_, **__):
        raise SafetensorError("No space left on device")

    monkeypatch.setattr("safetensors.torch.save_file", fill)
    message = cli_error("fit-variance", model, "--dataset", dataset, "--output-dir", tmp_path / "fitted")
    assert "fitted: No space left" in message and not (tmp_path / "fitted" / "scheduler").exists()


def test_a_billion_images_start_at_once(cli, model, tmp_path, monkeypatch):
    looked_at = []

    def stop(*_):
        raise KeyboardInterrupt

    def exists(path, original=Path.exists):
        if path.suffix == ".png":
            looked_at.append(path)
            assert len(looked_at) < 1000
        return original(path)

    monkeypatch.setattr(Path, "exists", exists)
    monkeypatch.setattr(Chain, "states", stop)
    with pytest.raises(SystemExit, match="130"):
        cli("sample", model, "--num-images", 10**9, "--output-dir", tmp_path)


@pytest.mark.parametrize("name", ["log.jsonl", "record.json", "samples.json"])
def test_a_name_is_the_users_again_once_our_files_are_deleted(cli, cli_error, sample, dataset, tmp_path, name):
    command = (
        [*sample, tmp_path] if name == "samples.json" else [*TRAIN, "--dataset", dataset, "--output-dir", tmp_path]
    )
    cli(*command)
    for path in tmp_path.glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    (tmp_path / name).write_text("mine")
    assert name in cli_error(*command) and (tmp_path / name).read_text() == "mine"


def test_a_run_whose_ledger_is_emptied_resumes(cli, run):
    (run / ".ddpm_hf" / "written").write_text("")
    cli("train", "--output-dir", run, "--resume", "--max-steps", 3)
    assert DDPMPaperPipeline.from_pretrained(run).record.training["steps"] == 3
