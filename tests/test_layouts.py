"""Splits and labels, as people lay them out."""

import json
import shutil
import zipfile

import datasets
import numpy as np
import pytest
from datasets.packaged_modules.imagefolder.imagefolder import ImageFolder
from helpers import load, pixels, random_images, write_images
from PIL import Image

from ddpm_hf.config.settings import DataSettings
from ddpm_hf.data import load_training_data


def classes(images):
    return [images.class_names[label] if label >= 0 else None for label in images.labels]


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("cifar_train/{}/1.png", "cifar_test/{}/1.png"),
        ("Training/{}/1.png", "Testing/{}/1.png"),
        ("archive/data/train/{}/1.png", "archive/data/valid/{}/1.png"),
        ("seg_train/seg_train/{}/1.png", "seg_test/seg_test/{}/1.png"),
        ("trainingset/{}/1.png", "testimages/{}/1.png"),
        ("imagesTr/{}/1.png", "imagesTs/{}/1.png"),
        ("training_{}/train/1.png", "training_{}/test/1.png"),
        ("train2017/{}/1.png", "val2017/{}/1.png"),
        ("TrainImages/{}/1.png", "TestImages/{}/1.png"),
        ("{}/train/1.png", "{}/eval/1.png"),
        ("train_{}/1.png", "test_{}/1.png"),
        ("{}/train_1.png", "{}/test_1.png"),
        ("my test run/train/{}/1.png", "my test run/test/{}/1.png"),
    ],
)
def test_splits_however_they_are_spelled_or_wrapped(tmp_path, training, held_out, zipped):
    names = [pattern.format(name) for pattern in (training, held_out) for name in ("cat", "dog")]
    images = write_images(tmp_path / "data", names)
    data = load(shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data") if zipped else tmp_path / "data", True)
    assert (data.train.names, data.held_out.names, classes(data.train)) == (names[:2], names[2:], ["cat", "dog"])
    assert np.array_equal(pixels(data.train), images[:2])


@pytest.mark.parametrize("folders", [("cats", "test"), ("a/train", "b"), ("a", "b/testing"), ("train", "cats")])
def test_an_ambiguous_layout_is_refused_until_all_is_asked_for(tmp_path, folders):
    write_images(tmp_path, [f"{folder}/1.png" for folder in folders])
    with pytest.raises(ValueError, match=r"(?s)ambiguous.*--split all"):
        load(tmp_path)
    assert len(load(tmp_path, labelled=True, split="all").train.class_names) == 2


def test_a_stray_among_files_that_are_named_by_split_is_refused(tmp_path):
    write_images(tmp_path, ["logo.png", *(f"{split}_{i}.png" for split in ("train", "test") for i in range(3))])
    with pytest.raises(ValueError, match=r"ambiguous.*logo\.png"):
        load(tmp_path)


def test_two_things_that_could_be_the_images_are_not_guessed_between(tmp_path):
    np.savez(tmp_path / "a.npz", scans=random_images(2) / 255, masks=random_images(2))
    with pytest.raises(ValueError, match="--image-column to one of: scans, masks"):
        load(tmp_path / "a.npz")
    write_images(tmp_path, ["data/preview.png", "all/1.png", "all/2.png"])
    shutil.make_archive(tmp_path / "data" / "train", "zip", tmp_path / "all")
    with pytest.raises(ValueError, match="zips that have more"):
        load(tmp_path / "data")


def test_classes_that_only_look_like_splits(tmp_path):
    write_images(tmp_path, ["bullet_train/1.png", "contest/1.png", "latest/1.png", "valve/1.png"])
    assert classes(load(tmp_path, labelled=True).train) == ["bullet_train", "contest", "latest", "valve"]


def test_test_images_alone_are_trained_on_only_when_asked(tmp_path):
    write_images(tmp_path, ["Testing/cat/1.png", "Testing/dog/1.png"])
    with pytest.raises(ValueError, match="--split test"):
        load(tmp_path)
    assert classes(load(tmp_path, labelled=True, split="test").train) == ["cat", "dog"]


@pytest.mark.parametrize("tool", [".ipynb_checkpoints", "train/cat/.ipynb_checkpoints", "__MACOSX", "train/@eaDir"])
def test_the_copies_that_tools_keep_are_left_out(tmp_path, tool):
    write_images(tmp_path, ["train/cat/1.png", "train/dog/1.png", f"{tool}/1-checkpoint.png"])
    data = load(tmp_path, labelled=True)
    assert classes(data.train) == ["cat", "dog"] and "1-checkpoint.png" in " ".join(data.describe())


def test_a_folder_of_zips(tmp_path):
    for split, count in (("train", 3), ("test", 1)):
        write_images(
            tmp_path / split, [f"{split[1]}{i}.png" for i in range(count)], (8, 8, 3) if count > 1 else (9, 9, 3)
        )
        shutil.make_archive(tmp_path / "data" / split, "zip", tmp_path / split)
    data = load(tmp_path / "data")
    assert (len(data.train), data.held_out.names) == (3, ["test/e0.png"])


def test_a_zip_is_read_again_when_it_changes_and_damage_is_named(tmp_path):
    path = tmp_path / "a.zip"
    for shade in (1, 2):
        with zipfile.ZipFile(path, "w") as archive, archive.open("a.bmp", "w") as file:
            Image.new("L", (8, 8), shade).save(file, "BMP")
        assert pixels(load(path).train).max() == shade
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="not a whole zip"):
        load(path)


NAMES = ["a.png", "café.png", "sub/c.png"]
CLEAN = "file_name,label\na.png,thé\ncafé.png,cat\nsub/c.png,thé\n"
SAVED = {
    "clean": CLEAN.encode(),
    "byte order mark": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons on Windows": CLEAN.replace(",", ";").replace("/", "\\").encode("cp1252"),
    "Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "old Mac": CLEAN.replace("\n", "\r").replace("é", "e\u0301").encode(),
    "title and gaps": ("sep=,\nMy scans,,\n\n" + CLEAN.replace("\n", ",\n,,\n")).encode(),
    "typed": CLEAN.replace("file_name,label", "File Name,Label").replace(",", " , ").encode(),
    "more columns": 'label,text,file_name\nthé,"a, b\nc",./a.png\ncat,,café.png\nthé,,sub/c.png\n'.encode(),
}


@pytest.mark.parametrize("variant", [*SAVED, "jsonl"])
def test_labels_come_from_metadata_however_it_was_saved(tmp_path, variant):
    write_images(tmp_path, NAMES)
    if variant == "jsonl":
        rows = [dict(zip(("file_name", "kind"), line.split(","), strict=True)) for line in CLEAN.split()[1:]]
        (tmp_path / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    else:
        (tmp_path / "metadata.csv").write_bytes(SAVED[variant])
    assert classes(load(tmp_path, labelled=True).train) == ["thé", "cat", "thé"]


def test_metadata_gives_the_labels_that_datasets_does(tmp_path):
    write_images(tmp_path, ["train/a.png", "train/b.png", "train/c.png", "test/a.png"])
    (tmp_path / "train" / "metadata.csv").write_text("file_name,age\nb.png,10\na.png,2\nc.png,10\n")
    (tmp_path / "test" / "metadata.csv").write_text("file_name,age\na.png,7\n")
    theirs = ImageFolder(data_files=datasets.data_files.DataFilesDict.from_patterns({"train": [f"{tmp_path}/train/*"]}))
    theirs.download_and_prepare()
    expected = {np.asarray(row["image"]).tobytes(): str(row["age"]) for row in theirs.as_dataset("train")}
    ours = load(tmp_path, labelled=True).train
    assert dict(zip(map(np.ndarray.tobytes, pixels(ours)), classes(ours), strict=True)) == expected
    assert ours.class_names == ["2", "10"]


def test_metadata_can_leave_gaps_and_give_splits(tmp_path):
    write_images(tmp_path, ["a.png", "b.png", "c.png", "d.png"])
    (tmp_path / "metadata.csv").write_text(
        "image_path,y,Subset\na.png,0.0,train\nb.png,,Train\nc.png,-1,train\nd.png,0,test"
    )
    data = load(tmp_path, labelled=True)
    assert (classes(data.train), data.held_out.names) == (["0", None, None], ["d.png"])
    assert "2 image(s) have no label" in " ".join(data.describe())


def test_captions_leave_the_classes_to_the_folders(tmp_path):
    write_images(tmp_path, ["cat/1.png", "dog/1.png"])
    (tmp_path / "metadata.csv").write_text("file_name,text\ncat/1.png,asleep\ndog/1.png,awake\n")
    assert classes(load(tmp_path, labelled=True).train) == ["cat", "dog"]
    assert classes(load(tmp_path, labelled=True, label_column="text").train) == ["asleep", "awake"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,label\na.png,cat", "needs a column file_name"),
        ("file_name,label\na,cat", "with its extension"),
        ("file_name,label\na.png,cat\na.png,dog", "more than one label"),
        ("file_name,label\na.png,cat, black", "line 2"),
        ("file_name,age,sex\na.png,1,f", "--label-column to one of: age, sex"),
    ],
)
def test_unclear_metadata_is_refused(tmp_path, text, message):
    write_images(tmp_path, ["a.png"])
    (tmp_path / "metadata.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        load(tmp_path, labelled=True)
    assert len(load(tmp_path).train) == 1


def test_minus_one_is_no_label(tmp_path):
    images, labels = random_images(3), [1, -1, 0]
    np.savez(tmp_path / "a.npz", x=images, y=labels)
    table = datasets.Dataset.from_dict({"image": list(map(Image.fromarray, images)), "y": labels})
    for data in (load(tmp_path / "a.npz", labelled=True), load_training_data(DataSettings(), table, labelled=True)):
        assert (data.train.class_names, data.train.labels.tolist()) == (["0", "1"], [1, -1, 0])
