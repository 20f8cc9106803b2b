"""Masks and label maps: as holes to inpaint, beside a dataset's images, and on either side of pairs."""

import json

import numpy as np
import pytest
import tifffile
from helpers import TRAIN, contents, load, pixels, random_images, write_images
from PIL import Image

from ddpm_hf import DDPMPaperPipeline, UserError

(PHOTOGRAPH,) = random_images(1, (16, 16, 3))
LEFT, RIGHT = np.zeros((2, 16, 16), bool)
LEFT[2:6, 2:6], RIGHT[9:14, 8:13] = True, True
HOLE = LEFT | RIGHT
PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0, 0, 0, 128]


def paint_labels(first, second, dtype=np.uint8):
    first, second = np.array(first), np.array(second)
    return (np.multiply.outer(LEFT, first) + np.multiply.outer(RIGHT, second)).astype(dtype)


def make_palette_image(indices, palette=PALETTE):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    return image


def make_stray_pixel_mask():
    mask = HOLE.astype(np.uint8)
    mask[3, 3] = 255
    return Image.fromarray(mask)


def find_changed_pixels(result):
    return (np.asarray(result.convert("RGB")) != PHOTOGRAPH).any(2)


MASKS = {
    "erased photograph": Image.fromarray(np.dstack([PHOTOGRAPH, ~HOLE * np.uint8(255)])),
    "erased black layer": Image.fromarray(np.dstack([0 * PHOTOGRAPH, ~HOLE * np.uint8(255)])),
    "strokes on a transparent layer": Image.fromarray(paint_labels([255, 0, 0, 255], [0, 0, 255, 255])),
    "palette": make_palette_image(paint_labels(1, 3)),
    "palette with a colored background": make_palette_image(paint_labels(1, 3), [68, 1, 84, *PALETTE[3:]]),
    "16-bit": Image.fromarray(paint_labels(1, 3, np.uint16)),
    "1 and 40": Image.fromarray(paint_labels(1, 40)),
    "0 and 1 with one 255": make_stray_pixel_mask(),
    "red and green": Image.fromarray(paint_labels([255, 0, 0], [0, 255, 0])),
}


@pytest.mark.parametrize("kind", MASKS)
def test_every_label_of_a_mask_is_repainted_and_nothing_else(pipe, tmp_path, kind):
    MASKS[kind].save(tmp_path / "mask.png")
    for mask in (tmp_path / "mask.png", MASKS[kind]):
        assert np.array_equal(
            find_changed_pixels(pipe.inpaint(PHOTOGRAPH, mask, num_inference_steps=2).images[0]), HOLE
        )


def test_jpeg_ringing_in_a_mask_is_not_repainted(pipe, tmp_path):
    Image.fromarray(HOLE).convert("RGB").save(tmp_path / "mask.jpg", quality=60)
    (result,) = pipe.inpaint(PHOTOGRAPH, tmp_path / "mask.jpg", num_inference_steps=2).images
    assert np.array_equal(find_changed_pixels(result), HOLE)


def test_a_mask_can_be_inverted(cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PHOTOGRAPH).save("x.png")
    Image.fromarray(~HOLE).save("keep.png")
    cli("inpaint", model, "--image", "x.png", "--mask", "keep.png", "--invert-mask", "--steps", 2)
    assert np.array_equal(find_changed_pixels(Image.open("inpainted.png")), HOLE)


@pytest.mark.parametrize(("mask_name", "mask_source"), [("x_mask001.png", "in"), ("masks/x.png", "in/masks")])
def test_masks_among_the_images_are_paired_with_them(cli, model, tmp_path, monkeypatch, mask_name, mask_source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in" / mask_name).parent.mkdir(parents=True)
    Image.fromarray(PHOTOGRAPH).save("in/x.png")
    Image.fromarray(HOLE).save(f"in/{mask_name}")
    cli("inpaint", model, "--image", "in", "--mask", mask_source, "--output", "out", "--steps", 2)
    assert [path.name for path in (tmp_path / "out").rglob("*.png")] == ["x.png"]
    assert np.array_equal(find_changed_pixels(Image.open("out/x.png")), HOLE)


def test_a_photograph_is_not_its_own_mask(cli_error, model, tmp_path):
    write_images(tmp_path / "in", ["x.png"])
    arguments = ["--image", tmp_path / "in", "--mask", tmp_path / "in", "--output", tmp_path / "out"]
    assert "that image itself" in cli_error("inpaint", model, *arguments)


def test_each_page_of_a_stack_takes_its_page_of_the_mask(cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    holes = np.stack([LEFT, np.zeros_like(LEFT), RIGHT])
    tifffile.imwrite("stack.tif", np.stack([PHOTOGRAPH] * 3))
    tifffile.imwrite("mask.tif", holes.astype(np.uint8), photometric="minisblack")
    cli("inpaint", model, "--image", "stack.tif", "--mask", "mask.tif", "--steps", 2)
    assert np.array_equal((tifffile.imread("inpainted.tif") != PHOTOGRAPH).any(3), holes)


def write_masked_dataset(root, image_name, mask_name, columns=None):
    images = write_images(root, [image_name.format(index) for index in range(4)], (16, 16, 3))
    masks = [np.roll(HOLE, index, 1) for index in range(4)]
    for index, mask in enumerate(masks):
        (path := root / mask_name.format(index)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask * np.uint8(255)).save(path)
    if columns:
        rows = [dict(zip(columns, (image_name.format(i), mask_name.format(i)), strict=True)) for i in range(4)]
        (root / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return images, np.stack(masks) * 255


@pytest.mark.parametrize(
    ("image_name", "mask_name", "columns", "input_column"),
    [
        ("train/images/{}.png", "train/masks/{}.png", None, "masks"),
        ("{}.png", "{}_mask.png", None, "mask"),
        ("{}.png", "other-{}.png", ("file_name", "mask_file_name"), "mask"),
        ("a/{}.png", "b/hint{}.png", ("file_name", "conditioning_image"), "conditioning_image"),
    ],
)
def test_masks_are_not_training_images_and_can_be_inputs(tmp_path, image_name, mask_name, columns, input_column):
    images, masks = write_masked_dataset(tmp_path, image_name, mask_name, columns)
    data = load(tmp_path)
    assert np.array_equal(pixels(data.train), images)
    assert f"--input-column {input_column}" in " ".join(data.describe())
    pairs = load(tmp_path, input_column=input_column).train
    assert np.array_equal(pixels(pairs), images) and np.array_equal(pixels(pairs.inputs)[..., 0], masks)


def test_photographs_in_a_class_called_mask_stay(tmp_path):
    write_images(tmp_path, ["mask/1.png", "mask/2.png", "no_mask/1.png", "face/2.png"], (16, 16, 3))
    assert len(load(tmp_path).train) == 4


def write_label_pairs(root, make_label_map):
    write_images(root / "photographs", [f"{index}.png" for index in range(4)], (16, 16, 3))
    (root / "labels").mkdir()
    for index in range(4):
        make_label_map(index).save(root / "labels" / f"{index}.png")


@pytest.mark.parametrize(
    "make_label_map",
    [
        lambda shift: Image.fromarray(np.roll(paint_labels(7, 40), shift)),
        lambda shift: Image.fromarray(np.roll(paint_labels(7, 26001, np.uint16), shift)),
        lambda shift: make_palette_image(np.roll(paint_labels(1, 3), shift)),
    ],
    ids=["8-bit", "16-bit", "palette"],
)
def test_label_maps_as_targets_come_back_with_their_own_values(cli, tmp_path, make_label_map):
    write_label_pairs(tmp_path, make_label_map)
    pairs = {"input_dataset": tmp_path / "photographs", "resolution": 12}
    shrunk = pixels(load(tmp_path / "labels", **pairs).train)
    assert len(np.unique(shrunk.reshape(-1, shrunk.shape[3]), axis=0)) == 3
    data_flags = ["--dataset", tmp_path / "labels", "--input-dataset", tmp_path / "photographs", "--resolution", 8]
    cli(*TRAIN, *data_flags, "--output-dir", tmp_path / "run")
    photograph = tmp_path / "photographs" / "0.png"
    cli("translate", tmp_path / "run", "--image", photograph, "--output", tmp_path / "out.png", "--steps", 2)
    (from_python,) = DDPMPaperPipeline.from_pretrained(tmp_path / "run").translate(Image.open(photograph)).images
    expected = make_label_map(0)
    for result in (Image.open(tmp_path / "out.png"), from_python):
        assert (result.mode, result.size) == (expected.mode, expected.size)
        assert set(np.unique(result)) <= set(np.unique(expected))


def test_label_maps_as_inputs_are_spread_over_the_range(cli, tmp_path):
    write_label_pairs(tmp_path, lambda shift: Image.fromarray(np.roll(paint_labels(33, 34), shift)))
    inputs = load(tmp_path / "photographs", input_dataset=tmp_path / "labels", resolution=12).train.inputs
    assert np.unique(pixels(inputs)).tolist() == [0, 128, 255]
    cli(
        *TRAIN,
        "--dataset",
        tmp_path / "photographs",
        "--input-dataset",
        tmp_path / "labels",
        "--output-dir",
        tmp_path / "run",
    )
    pipe = DDPMPaperPipeline.from_pretrained(tmp_path / "run")
    seen = []
    pipe.unet.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0][0, 3]))
    pipe.translate(paint_labels(33, 34), num_inference_steps=1)
    np.testing.assert_allclose(seen[0], paint_labels(128, 255) / 127.5 - 1, atol=1e-6)
    with pytest.raises(UserError, match="35"):
        pipe.translate(paint_labels(33, 35))


def test_a_mask_is_never_replaced_by_a_result(cli_error, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_masked_dataset(tmp_path, "in/{}.png", "masks/{}.png")
    before = contents(tmp_path)
    assert "is an input" in cli_error(
        "inpaint", model, "--image", "in", "--mask", "masks", "--output", "masks", "--overwrite"
    )
    assert contents(tmp_path) == before
