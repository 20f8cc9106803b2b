"""Datasets as other tools write them: stacks, label files, splits, pairs, transparency and less common formats."""

import json
import struct
import zipfile
import zlib

import imagecodecs
import numpy as np
import pyarrow
import pydicom
import pytest
import tifffile
from helpers import TRAIN, load, pixels, random_images, write_images
from PIL import Image
from pyarrow.parquet import write_table
from pydicom.pixels import apply_modality_lut
from test_formats import DICOM, decoded, saved, tiff
from test_layouts import classes

import ddpm_hf
from ddpm_hf import UserError


def write_labels(directory, labels, encoding="utf-8"):
    write_images(directory, [f"{index:02}.png" for index in range(len(labels))])
    rows = [f"{index:02}.png,{label}" for index, label in enumerate(labels)]
    (directory / "metadata.csv").write_text("\n".join(["file_name,label", *rows]), encoding)
    return directory


@pytest.mark.parametrize("suffix", [".jp2", ".ppm"])
def test_12_bit_color_in_a_16_bit_file_is_read(tmp_path, suffix):
    image = np.random.default_rng(0).integers(0, 4096, (16, 16, 3), np.uint16)
    encoded = imagecodecs.jpeg2k_encode(image, codecformat="jp2")
    (tmp_path / f"scan{suffix}").write_bytes(
        encoded if suffix == ".jp2" else b"P6 16 16 65535\n" + image.astype(">u2").tobytes()
    )
    assert np.array_equal(pixels(load(tmp_path).train)[0], (image * (255 / 4095)).round())


def test_an_imagej_file_with_a_lut_keeps_both_channels():
    channels = random_images(2, (8, 10))
    lut = np.outer([256, 0, 0], np.arange(256)).astype(np.uint16)
    encoded = tiff(channels, imagej=True, colormap=lut, metadata={"axes": "CYX"})
    assert np.array_equal(decoded(encoded), channels.transpose(1, 2, 0))


def test_an_imagej_stack_with_one_directory_gives_every_slice(tmp_path):
    stack = random_images(5, (2, 8, 10))
    tifffile.imwrite(tmp_path / "stack.tif", stack, imagej=True, truncate=True, metadata={"axes": "ZCYX"})
    assert np.array_equal(load(tmp_path, channels=2, resolution="8x10").train[:], stack)


def test_every_page_is_an_image_and_a_stack_is_not_split(tmp_path):
    stacks = random_images(3, (40, 8, 8))
    for index, stack in enumerate(stacks):
        tifffile.imwrite(tmp_path / f"{index}.tif", stack, imagej=True, metadata={"axes": "ZYX"})
    parts = [pixels(part)[..., 0] for part in load(tmp_path) if part is not None]
    assert sum(map(len, parts)) == 120
    for stack in stacks:
        page_counts = [(part[:, None] == stack).all((2, 3)).sum() for part in parts]
        assert max(page_counts) == 40


def test_many_stacks_hold_whole_stacks_out(tmp_path):
    for index, stack in enumerate(random_images(30, (6, 8, 8))):
        tifffile.imwrite(tmp_path / f"{index}.tif", stack, imagej=True, metadata={"axes": "ZYX"})
    train, held_out = ({name.partition("#")[0] for name in part.names} for part in load(tmp_path))
    assert held_out and train.isdisjoint(held_out)


def test_a_late_exif_chunk_gives_one_size(tmp_path):
    (image,) = random_images(1, (16, 40, 3))
    exif = Image.Exif()
    exif[274] = 6
    body = b"eXIf" + exif.tobytes()[6:]
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    encoded = saved(Image.fromarray(image), "PNG")
    assert np.array_equal(decoded(encoded[:-12] + chunk + encoded[-12:]), np.rot90(image, -1))


def write_dicom(path, stored, **attributes):
    scan = pydicom.dcmread(DICOM / "CT_small.dcm")
    for name in ("RescaleSlope", "RescaleIntercept", "PixelPaddingValue"):
        delattr(scan, name)
    scan.Rows, scan.Columns = stored.shape
    scan.PixelRepresentation, scan.BitsStored, scan.HighBit, scan.PixelData = 0, 12, 11, stored.astype("<u2").tobytes()
    for name, value in attributes.items():
        setattr(scan, name, value)
        scan[name].VR = scan[name].VR[:2]  # "US or SS" is US here.
    scan.save_as(path)
    return scan


def test_monochrome1_is_inverted_after_its_modality_lut(tmp_path):
    lut = pydicom.Dataset()
    lut.add_new("LUTDescriptor", "US", [4096, 0, 16])
    lut.add_new("LUTData", "US", (np.linspace(0, 1, 4096) ** 2 * 4095).round().astype(int).tolist())
    stored = np.arange(0, 4096, 64).reshape(8, 8)
    scan = write_dicom(
        path := tmp_path / "a.dcm", stored, PhotometricInterpretation="MONOCHROME1", ModalityLUTSequence=[lut]
    )
    expected = (4095 - apply_modality_lut(stored, scan)) * (255 / 4095)
    assert np.array_equal(decoded(str(path), (0, 4095))[..., 0], expected.round())


def test_the_whole_padding_range_is_missing(tmp_path):
    stored = np.arange(64).reshape(8, 8) * 10
    stored[:2] = np.arange(4080, 4096).reshape(2, 8)
    write_dicom(tmp_path / "a.dcm", stored, PixelPaddingValue=4095, PixelPaddingRangeLimit=4080)
    (image,) = pixels(load(tmp_path).train)
    assert not image[:2].any() and image.max() == 255


def test_a_dicom_failure_is_forgotten_once_a_decoder_is_installed(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    write_dicom(tmp_path / "data" / "a.dcm", np.arange(64).reshape(8, 8))

    def fail_to_decode(*arguments, **options):
        raise RuntimeError("all plugins are missing dependencies: pylibjpeg")

    with monkeypatch.context() as patch:
        patch.setattr("ddpm_hf.data.formats.dicom.pixel_array", fail_to_decode)
        with pytest.raises(UserError, match="pylibjpeg"):
            load(tmp_path / "data")
    (tmp_path / "pylibjpeg.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert len(load(tmp_path / "data").train) == 1


def test_dataset_json_gives_the_labels_of_a_sharded_zip(tmp_path):
    names = [f"{index // 2:05}/img{index:08}.png" for index in range(4)]
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("dataset.json", json.dumps({"labels": list(zip(names, [2, 0, 1, 2], strict=True))}))
        for name, image in zip(names, random_images(4), strict=True):
            archive.writestr(name, saved(Image.fromarray(image), "PNG"))
    assert classes(load(tmp_path / "data.zip", labelled=True).train) == ["2", "0", "1", "2"]


def test_metadata_parquet_gives_the_labels(tmp_path):
    write_images(tmp_path / "train", ["a.png", "b.png"])
    write_table(
        pyarrow.table({"file_name": ["a.png", "b.png"], "label": ["dog", "cat"]}),
        tmp_path / "train" / "metadata.parquet",
    )
    assert classes(load(tmp_path, labelled=True).train) == ["dog", "cat"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["-1", "1", "-1", "1"], ["-1", "1", "-1", "1"]),
        (["-1", "0", "1", "0"], [None, "0", "1", "0"]),
        (["NA", "EU", "None", "EU"], ["NA", "EU", "None", "EU"]),
    ],
)
def test_only_minus_one_beside_indices_is_a_missing_label(tmp_path, labels, expected):
    assert classes(load(write_labels(tmp_path, labels), labelled=True).train) == expected


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (["cat", "Cat", "dog", "dog"], "cat.*Cat|Cat.*cat"),
        ([f"{1.37 * index:.2f}" for index in range(40)], "measurements"),
    ],
)
def test_labels_that_cannot_be_classes_are_refused(tmp_path, labels, cause):
    with pytest.raises(UserError, match=cause):
        load(write_labels(tmp_path, labels), labelled=True)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ["кошка", "собака"]),
        ("shift_jis", ["ねこ", "いぬ"]),
        ("cp1252", ["café", "crème"]),
        ("utf-16", ["猫", "犬"]),
    ],
)
def test_a_metadata_file_in_a_legacy_encoding_is_decoded(tmp_path, encoding, names):
    assert classes(load(write_labels(tmp_path, names * 6, encoding), labelled=True).train) == names * 6


def test_utf8_names_in_a_zip_need_no_flag(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "data.zip", "w") as archive:
        for placeholder, image in zip(("A" * 10, "B" * 12), random_images(2), strict=True):
            archive.writestr(f"{placeholder}/1.png", saved(Image.fromarray(image), "PNG"))
    path.write_bytes(path.read_bytes().replace(b"A" * 10, "кошка".encode()).replace(b"B" * 12, "собака".encode()))
    assert load(path, labelled=True).train.class_names == ["кошка", "собака"]


def test_naming_the_training_array_keeps_the_validation_array(tmp_path):
    images = random_images(9)
    np.savez(path := tmp_path / "data.npz", train_images=images[:6], val_images=images[6:])
    data = load(path, image_column="train_images")
    assert np.array_equal(pixels(data.train), images[:6]) and np.array_equal(pixels(data.held_out), images[6:])


def test_tuples_that_are_not_images_and_labels_are_refused(tmp_path):
    write_images(tmp_path, names := [f"{index}.png" for index in range(6)])
    paths = [str(tmp_path / name) for name in names]
    options = {"output_dir": tmp_path / "run", "max_steps": 1}
    with pytest.raises(UserError, match="input_column"):
        ddpm_hf.train((paths[:3], paths[3:]), **options)
    with pytest.raises(UserError, match="one-hot"):
        ddpm_hf.train((random_images(120), np.eye(3)[np.arange(120) % 3]), **options)


@pytest.mark.parametrize(("size", "suffix"), [((32, 32), "x4"), ((35, 33), "")])
def test_super_resolution_pairs_are_matched_and_trimmed(tmp_path, size, suffix):
    images = write_images(tmp_path / "large", ["0001.png", "0002.png"], (*size, 3))
    write_images(tmp_path / "small", [f"0001{suffix}.png", f"0002{suffix}.png"])
    data = load(tmp_path / "large", input_dataset=tmp_path / "small", resolution=32).train
    assert data.pairing.zoom == 4 and np.array_equal(pixels(data), images[:, :32, :32])


@pytest.mark.parametrize("side", ["left", "right"])
def test_side_by_side_pairs_are_split(tmp_path, side):
    images = write_images(tmp_path, ["1.png", "2.png"], (8, 16, 3))
    inputs, targets = np.split(images, 2, axis=2)[:: 1 if side == "left" else -1]
    data = load(tmp_path, input_from=side).train
    assert np.array_equal(pixels(data), targets) and np.array_equal(pixels(data.inputs), inputs)


def test_mvtec_layout_is_read(tmp_path):
    images = write_images(tmp_path, ["train/good/0.png", "train/good/1.png", "test/good/0.png", "test/crack/0.png"])
    (tmp_path / "ground_truth" / "crack").mkdir(parents=True)
    Image.fromarray(np.tri(8, dtype=bool)).save(tmp_path / "ground_truth" / "crack" / "0_mask.png")
    assert np.array_equal(pixels(load(tmp_path, split="train").train), images[:2])


def test_sprites_stay_rgba_from_training_to_results(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sprites = random_images(3, (8, 8, 4))
    sprites[..., 3] = np.tri(8) * 255
    (tmp_path / "data").mkdir()
    for index, sprite in enumerate(sprites):
        Image.fromarray(sprite).save(f"data/{index}.png")
    Image.fromarray(sprites[0]).quantize().save("data/palette.png")
    assert np.array_equal(pixels(load(tmp_path / "data", channels=4).train)[:3], sprites * (sprites[..., 3:] > 0))
    cli(*TRAIN, "--dataset", "data", "--channels", 4, "--output-dir", "run")
    cli("sample", "run", "--num-images", 2, "--steps", 2)
    cli("denoise", "run", "--image", "data/0.png", "--sigma", 0)
    assert np.array_equal(Image.open("denoised.png"), sprites[0])
    sample = np.asarray(Image.open("samples/000000.png"))
    assert sample.shape == (8, 8, 4) and np.array_equal(np.asarray(Image.open("samples/grid.png"))[2:10, 2:10], sample)
