import json
import os
import shutil
import struct
import threading
import time
import zlib
from functools import wraps

import datasets
import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import load, pixels, random_images, write_images
from PIL import Image, ImageOps

from ddpm_hf.config.settings import DataSettings
from ddpm_hf.data import cache, load_images, load_training_data, locating, reading


def table(images, **columns):
    return datasets.Dataset.from_dict({"img": [Image.fromarray(image) for image in images], **columns})


def test_the_embedded_data():
    data = load(None, labelled=True)
    assert (len(data.train), len(data.held_out), data.train.shape) == (1900, 100, (1, 28, 28))
    assert np.bincount(np.concatenate([data.train.labels, data.held_out.labels])).tolist() == [200] * 10
    assert data.train.class_names[1] == "Trouser" and locating.EMBEDDED.stat().st_size < 1.5e6


@pytest.mark.parametrize(
    "form", ["folder", "npy", "npy-first", "npy-fortran", "npz", "parquet", "disk", "python", "zip"]
)
def test_every_form_gives_the_same_images(tmp_path, form):
    images, path, given = random_images(5, (8, 12, 3)), tmp_path / "my [data] ü", None
    if form in ("folder", "zip"):
        write_images(path, [f"{i}.png" for i in range(5)], (8, 12, 3))
        path = shutil.make_archive(path, "zip", path) if form == "zip" else path
    elif form.startswith("npy"):
        layouts = {
            "npy": images,
            "npy-first": images.transpose(0, 3, 1, 2).copy(),
            "npy-fortran": np.asfortranarray(images),
        }
        np.save(path := path.with_suffix(".npy"), layouts[form])
    elif form == "npz":
        np.savez_compressed(path := path.with_suffix(".npz"), images, np.arange(5))
    elif form == "parquet":
        path.mkdir()
        table(images).to_parquet(tmp_path / "part.parquet")
        (tmp_path / "part.parquet").rename(path / "part.parquet")
    elif form == "disk":
        table(images).save_to_disk(path)
    else:
        given = table(images)
    found = load_training_data(DataSettings(dataset=path), given).train
    assert np.array_equal(pixels(found), images) and found.origin["hub_id"] is None


def test_no_image_is_dropped_whatever_it_is_called(tmp_path):
    names = [
        "my_test_1.png",
        "A B [1].PNG",
        "猫.jpeg",
        "deep/er/val.png",
        ".hidden/x.png",
        "no_suffix",
        "x.txt",
        "contest/a.png",
    ]
    write_images(tmp_path, names)
    for stray in ("notes.md", "._A.png", "metadata.csv", "old.zip", "deep/Thumbs.db"):
        (tmp_path / stray).write_text("not an image")
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    data = load(tmp_path)
    assert sorted(data.train.names) == sorted(names)
    assert "4 file(s) that are not images" in "".join(data.describe())


def test_split_folders(tmp_path):
    write_images(tmp_path, ["Train/cat/1.png", "Train/dog/1.png", "val/dog/2.png", "test/cat/3.png"])
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "README.md").write_text("notes")
    data = load(tmp_path, labelled=True)
    assert (data.train.class_names, data.train.labels.tolist(), data.held_out.names) == (
        ["cat", "dog"],
        [0, 1],
        ["val/dog/2.png"],
    )
    assert load_images(DataSettings(dataset=tmp_path)).names == ["test/cat/3.png"]
    assert load(tmp_path, split="test").train.names == ["test/cat/3.png"]


@pytest.mark.parametrize("other", ["car/1.png", "loose.png"])
def test_train_beside_other_images_is_ambiguous(tmp_path, other):
    write_images(tmp_path, ["train/1.png", other])
    with pytest.raises(ValueError, match="ambiguous"):
        load(tmp_path)


def test_an_archive_with_splits(tmp_path):
    arrays = {
        "x_train": random_images(4, (8, 8)),
        "y_train": np.array([10, 2, 2, 10]),
        "x_test": random_images(4, (8, 8), 1),
    }
    np.savez(tmp_path / "a.npz", **arrays, y_test=np.arange(4))
    data = load(tmp_path / "a.npz", labelled=True)
    assert np.array_equal(pixels(data.held_out)[..., 0], arrays["x_test"])
    assert (data.train.class_names, data.train.labels.tolist()) == (["2", "10"], [1, 0, 0, 1])


@pytest.mark.parametrize(
    "array", [np.zeros((2, 8, 8), complex), np.array([{"a": 1}]), np.zeros((2, 8, 8, 8), np.uint8)]
)
def test_other_arrays_are_refused(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ValueError, match=r"needs numbers|first or last"):
        load(tmp_path / "a.npy")


def test_ambiguous_columns_are_listed():
    images = random_images(2)
    data = table(images, mask=[Image.new("L", (8, 8))] * 2, kind=["a", "b"], year=[1, 2])
    with pytest.raises(ValueError, match="--image-column to one of: img, mask"):
        load_training_data(DataSettings(), data)
    with pytest.raises(ValueError, match="--label-column to one of: kind, year"):
        load_training_data(DataSettings(image_column="img"), data, labelled=True)
    found = load_training_data(DataSettings(image_column="mask", label_column="kind"), data, labelled=True).train
    assert (found.shape, found.class_names) == ((1, 8, 8), ["a", "b"])


def test_held_out_images_are_stable_and_have_no_copy_in_training(tmp_path):
    images = random_images(200)
    np.save(tmp_path / "a.npy", images)
    np.save(tmp_path / "b.npy", np.concatenate([images[::-1], images]))
    first, second = load(tmp_path / "a.npy"), load(tmp_path / "b.npy")
    assert len(first.held_out) == 10 and set(first.held_out.hashes) == set(second.held_out.hashes)
    assert not set(second.train.hashes) & set(second.held_out.hashes)
    assert load_images(DataSettings(dataset=tmp_path / "a.npy", split="held-out")).digest == first.held_out.digest


def test_mixed_sizes_get_a_stated_default_and_a_centre_crop(tmp_path):
    wide = np.zeros((100, 300), np.uint8)
    wide[:, 90:210] = 255
    Image.fromarray(wide).save(tmp_path / "wide.png")
    Image.new("L", (500, 400), 7).save(tmp_path / "large.png")
    data = load(tmp_path)
    assert data.train.shape == (1, 64, 64) and "--resolution" in "".join(data.describe())
    assert [np.unique(image).tolist() for image in pixels(data.train)] == [[7], [255]]
    assert load(tmp_path, resolution="16x24", channels=3).train.shape == (3, 16, 24)


def test_colour_modes_and_transparency(tmp_path):
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(tmp_path / "0.tif")
    Image.new("RGB", (8, 8), (255, 0, 0)).quantize().save(tmp_path / "1.gif")
    Image.new("RGBA", (8, 8), (255, 0, 0, 128)).save(tmp_path / "2.png")
    Image.new("P", (8, 8), 0).save(tmp_path / "3.png", transparency=0)
    assert pixels(load(tmp_path).train)[:, 0, 0].tolist() == [[255, 0, 0], [255, 0, 0], [255, 127, 127], [255] * 3]
    assert pixels(load(tmp_path, background="black").train)[2:, 0, 0].tolist() == [[128, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(tmp_path, suffix, orientation):
    stored, exif = Image.fromarray(random_images(1, (8, 12, 3))[0]), Image.Exif()
    exif[274] = orientation
    stored.save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    stored.info["exif"] = exif.tobytes()
    assert np.array_equal(pixels(load(tmp_path).train)[0], ImageOps.exif_transpose(stored))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("kind", ["png", "tiff"])
def test_sixteen_bit_images_share_one_scale(tmp_path, channels, kind):
    write = imagecodecs.imwrite if kind == "png" else tifffile.imwrite
    for name, value in (("train/a", 1000), ("train/b", 16), ("test/c", 4095)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write(tmp_path / f"{name}.{kind}", np.full((8, 8, channels), value, np.uint16).squeeze())
    data = load(tmp_path)
    assert (pixels(data.train)[:, 0, 0, 0].tolist(), pixels(data.held_out).min()) == ([62, 1], 255)
    assert data.train.shape[0] == channels and "4095 is white" in "".join(data.describe())
    assert pixels(load(tmp_path, bit_depth=16).train).max() == 4
    with pytest.raises(ValueError, match="would clip"):
        load(tmp_path, bit_depth=10)


def test_unreadable_files_are_named_and_skipped_only_by_choice(tmp_path):
    write_images(tmp_path, ["good.png", "cut.png", "huge.png"])
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:100])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    data, header = (
        (tmp_path / "huge.png").read_bytes(),
        b"IHDR" + struct.pack(">IIBBBBB", 10_000, 10_000, 8, 2, 0, 0, 0),
    )
    (tmp_path / "huge.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(ValueError, match=r"cut.png.*empty.jpg.*huge.png \(it has more than 80 million.*phone.HEIC"):
        load(tmp_path)
    assert load(tmp_path, skip_unreadable=True).train.names == ["good.png"]


@pytest.mark.parametrize("linked", [False, True])
def test_images_are_decoded_once_and_again_when_a_file_changes(tmp_path, monkeypatch, linked):
    path = tmp_path / "a.bmp"

    def shade():
        links = datasets.Dataset.from_dict({"image": [str(path)]}).cast_column("image", datasets.Image())
        return pixels(load_training_data(DataSettings(dataset=tmp_path), links if linked else None).train).max()

    Image.new("L", (8, 8), 1).save(path)
    assert shade() == 1
    with monkeypatch.context() as patch:
        patch.setattr(reading, "read_pixels", wraps(reading.read_pixels)(lambda *_: pytest.fail("It was decoded.")))
        assert shade() == 1
    before = path.stat()
    Image.new("L", (8, 8), 2).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shade() == 2


def test_a_cache_in_several_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_WRITE_BYTES", 1000)
    np.save(tmp_path / "a.npy", images := random_images(30))
    found = load(tmp_path / "a.npy").train
    assert found.table.data.column("pixels").num_chunks > 1 and found.names[-1] == "row 29"
    assert np.array_equal(pixels(found.select([29, 0, 13])), images[[29, 0, 13]])


def test_inspect(cli, dataset, tmp_path):
    report = json.loads(
        cli("inspect", "--dataset", dataset, "--json", "--preview", tmp_path / "p.png", "--conditional")
    )
    assert [report[key] for key in ("num_images", "height", "width", "channels", "classes")] == [
        120,
        8,
        8,
        3,
        ["cat", "dog"],
    ]
    assert report["mean"] == pytest.approx(random_images(120).mean())
    assert Image.open(tmp_path / "p.png").size == (82, 82)
    assert "6 more are held out" in cli("inspect", "--dataset", dataset)


def test_every_png_of_the_suite_agrees_with_libpng(real_data):
    folder = real_data / "images" / "pngsuite"
    images = load_images(DataSettings(dataset=folder, resolution=32))
    assert len(images) == 161
    for name, found in zip(images.names, pixels(images), strict=True):
        decoded = np.atleast_3d(imagecodecs.png_decode((folder / name).read_bytes()))
        if decoded.shape[:2] == (32, 32):
            values = decoded / np.iinfo(decoded.dtype).max
            if values.shape[2] in (2, 4):
                values = values[..., :-1] * values[..., -1:] + 1 - values[..., -1:]
            assert np.abs(found - 255 * values).max() <= 1.5, name


def test_all_eight_orientations_of_a_photo_come_out_upright(real_data):
    images = pixels(load_images(DataSettings(dataset=real_data / "images" / "exif", resolution="32x48"))).astype(float)
    assert len(images) == 8 and np.abs(images - images[0]).mean((1, 2, 3)).max() < 3


def test_training_on_a_file_named_test_is_said(tmp_path):
    table(random_images(3)).to_parquet(tmp_path / "test-00000.parquet")
    data = load_training_data(DataSettings(dataset=tmp_path / "test-00000.parquet"))
    assert any("named as test data" in line for line in data.describe())


def test_slow_images_are_decoded_on_several_threads_in_order_with_progress(tmp_path, monkeypatch, caplog):
    threads, read_pixels = set(), reading.read_pixels

    def slowly(*arguments):
        threads.add(threading.get_ident())
        time.sleep(0.005)
        return read_pixels(*arguments)

    monkeypatch.setattr(reading, "read_pixels", slowly)
    monkeypatch.setattr("ddpm_hf.data.parallel.usable_cores", lambda: 4)
    monkeypatch.setattr("ddpm_hf.runtime.messages.REPORT_SECONDS", 0)
    caplog.set_level("INFO", "ddpm_hf")
    images = write_images(tmp_path, [f"{i:02d}.png" for i in range(40)])
    assert np.array_equal(pixels(load(tmp_path).train), images)
    assert len(threads) > 2 and "Reading images: 20 of 40" in caplog.text
