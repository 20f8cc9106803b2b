"""Datasets on a Hub on loopback, through the real `datasets`."""

import io
import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
from helpers import TRAIN, load, pixels, random_images, write_images
from PIL import Image
from test_formats import DICOM, saved

from ddpm_hf.config.settings import DataSettings
from ddpm_hf.data import load_images


@pytest.fixture
def name(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    hub.create(name := f"org/{tmp_path.name}", private=False)
    return name


def parquet(images):
    table = datasets.Dataset.from_dict({"img": list(map(Image.fromarray, images)), "label": [1] * len(images)})
    table.cast_column("label", datasets.ClassLabel(names=["cat", "dog"])).to_parquet(file := io.BytesIO())
    return file.getvalue()


def test_only_the_needed_splits_are_fetched_and_they_serve_offline(hub, name, monkeypatch):
    splits = {split: random_images(3, number=i) for i, split in enumerate(["train", "validation", "test"])}
    hub.commit(name, {f"data/{split}-00000-of-00001.parquet": parquet(images) for split, images in splits.items()})
    for _ in ("online", "offline"):
        data = load(name, labelled=True)
        assert np.array_equal(pixels(data.train), splits["train"]) and data.train.class_names == ["cat", "dog"]
        assert np.array_equal(pixels(data.held_out), splits["validation"]) and data.train.origin["hub_id"] == name
        assert sorted(hub.downloads) == ["data/train-00000-of-00001.parquet", "data/validation-00000-of-00001.parquet"]
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def test_a_configuration_is_chosen_and_a_whole_copy_serves_offline(hub, name, monkeypatch):
    configs = [{"config_name": size, "data_files": f"{size}/*"} for size in ("big", "small")]
    files = {f"{size}/a.parquet": parquet(random_images(count)) for size, count in (("big", 5), ("small", 2))}
    hub.commit(name, files | {"README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n".encode()})
    assert len(load(name, dataset_config="small").train) == 2
    datasets.load_dataset(name, "big")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert len(load(name, dataset_config="big").train) == 5


@pytest.mark.slow
def test_a_run_keeps_to_its_revision(cli, hub, name, tmp_path):
    first = hub.commit(name, {"train.parquet": parquet(random_images(4))})
    cli(*TRAIN, "--dataset", name, "--output-dir", run := tmp_path / "run")
    hub.commit(name, {"train.parquet": parquet(random_images(7))})
    shutil.rmtree(tmp_path / "cache")
    cli("train", "--output-dir", run, "--resume", "--max-steps", 3)
    assert "trained on 4 of them" in cli("likelihood", run, "--evaluations", 2)
    assert (len(load(name).train), len(load(name, dataset_revision=first).train)) == (7, 4)


@pytest.mark.parametrize("archives", [{"data.zip": "."}, {"train.zip": "train", "test.zip": "test"}])
def test_a_dataset_of_zips(hub, name, tmp_path, archives):
    images = write_images(tmp_path / "pets", ["train/cat/1.png", "train/dog/1.png", "test/dog/2.png"])
    zips = {
        file: shutil.make_archive(tmp_path / file, "zip", tmp_path / "pets" / part) for file, part in archives.items()
    }
    hub.commit(name, {file: Path(path).read_bytes() for file, path in zips.items()})
    train, held_out = load(name, labelled=True)
    assert np.array_equal(pixels(train), images[:2]) and np.array_equal(pixels(held_out), images[2:])
    assert train.class_names == ["cat", "dog"] and train.origin["hub_id"] == name


def test_a_table_that_points_into_a_zip(tmp_path):
    images = write_images(tmp_path / "pets", ["1.png"])
    link = f"zip://1.png::{shutil.make_archive(tmp_path / 'pets', 'zip', tmp_path / 'pets')}"
    table = datasets.Dataset.from_dict({"image": [link]}).cast_column("image", datasets.Image())
    assert np.array_equal(pixels(load_images(DataSettings(), table)), images)


def test_a_dataset_of_only_test_images_is_the_users_choice(hub, name):
    hub.commit(name, {"test.parquet": parquet(random_images(3))})
    with pytest.raises(ValueError, match="--split test"):
        load(name)
    assert len(load(name, split="test").train) == 3


@pytest.mark.parametrize("suffix", [".dcm", ".avif"])
def test_formats_that_datasets_does_not_know_are_read(hub, name, suffix):
    encoded = (DICOM / "CT_small.dcm").read_bytes() if suffix == ".dcm" else saved(Image.new("RGB", (8, 8)), "AVIF")
    hub.commit(name, {f"train/{label}/1{suffix}": encoded for label in ("cat", "dog")})
    assert load(name, labelled=True).train.class_names == ["cat", "dog"]


def test_masks_in_a_repository_are_not_training_images(hub, name):
    images = random_images(2)
    files = {f"train/images/{index}.png": saved(Image.fromarray(image), "PNG") for index, image in enumerate(images)}
    masks = {f"train/masks/{index}.png": saved(Image.fromarray(np.tri(8, dtype=bool)), "PNG") for index in range(2)}
    hub.commit(name, files | masks)
    assert np.array_equal(pixels(load(name).train), images)
