"""Results keep every page and the file's metadata, and jobs on directories lose no work."""

import shutil

import numpy as np
import pydicom
import pytest
import tifffile
from helpers import TRAIN, contents, random_images, seed, write_images
from PIL import Image, ImageSequence
from PIL.ExifTags import GPS, IFD, Base
from test_formats import DICOM

from ddpm_hf import DDPMPaperPipeline, UserError

PIXEL_SCALE, TIEPOINTS, TRANSFORMATION, KEY_DIRECTORY, NODATA = 33550, 33922, 34264, 34735, 42113
UPSCALE = ["--steps", 2, "--factor", 2]


@pytest.fixture(autouse=True)
def work_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_page_of_a_stack_is_denoised_in_place(cli, model):
    stack = random_images(6, (12, 12))
    calibration = {"axes": "TZYX", "unit": "um", "spacing": 2.5, "finterval": 0.5}
    tifffile.imwrite("stack.tif", stack.reshape(2, 3, 12, 12), imagej=True, resolution=(4, 4), metadata=calibration)
    from_python = DDPMPaperPipeline.from_pretrained(model).denoise("stack.tif", 0).images
    assert np.array_equal(from_python, stack)
    cli("denoise", model, "--image", "stack.tif", "--output", "stack.tif", "--overwrite", "--sigma", 20)
    with tifffile.TiffFile("stack.tif") as result:
        assert (result.series[0].axes, result.pages.first.resolution) == ("TZYX", (4, 4))
        assert [result.imagej_metadata[key] for key in ("unit", "spacing", "finterval")] == ["um", 2.5, 0.5]
        for page, original in zip(result.asarray().reshape(6, -1), stack.reshape(6, -1), strict=True):
            assert 0.8 < np.corrcoef(page, original)[0, 1] < 0.9999


def test_a_stack_is_refused_as_a_png(cli_error, model):
    tifffile.imwrite("stack.tif", random_images(5, (12, 12)))
    assert "5 pages" in cli_error("denoise", model, "--image", "stack.tif", "--output", "out.png", "--sigma", 5)


def test_an_animation_stays_one(cli, model):
    first, *others = map(Image.fromarray, random_images(3, (12, 12)))
    first.save("in.gif", append_images=others, duration=[50, 100, 200])
    cli("denoise", model, "--image", "in.gif", "--sigma", 0)
    frames = [
        (frame.info["duration"], np.array(frame.convert("L")))
        for frame in ImageSequence.Iterator(Image.open("denoised.png"))
    ]
    assert [duration for duration, _ in frames] == [50, 100, 200]
    assert np.array_equal([pixels for _, pixels in frames], [first, *others])


@pytest.mark.parametrize(("command", "suffix"), [(["anomaly-map"], ".npy"), (["compress", "--bytes", 20], ".ddpm")])
def test_formats_of_one_page_get_a_file_for_each(cli, model, tmp_path, command, suffix):
    tifffile.imwrite("stack.tif", random_images(2))
    cli(*command, model, "--image", "stack.tif")
    first, second = sorted(tmp_path.glob(f"*{suffix}"))
    assert first.stem.endswith("-page1") and first.read_bytes() != second.read_bytes()


def test_ome_calibration_is_scaled(cli, model):
    calibration = {"axes": "ZCYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 3.0}
    stack = random_images(2, (3, 8, 8)).astype(np.uint16) * 257
    tifffile.imwrite("in.ome.tif", stack, photometric="minisblack", metadata=calibration)
    cli("upscale", model, "--image", "in.ome.tif", *UPSCALE)
    with tifffile.TiffFile("upscaled.tif") as result:
        attributes = tifffile.xml2dict(result.ome_metadata)["OME"]["Image"]["Pixels"]
        assert (result.series[0].axes, result.series[0].shape) == ("ZCYX", (2, 3, 16, 16))
    assert [attributes[f"PhysicalSize{axis}"] for axis in "XYZ"] == [0.25, 0.125, 3]


def locate_corners(path):
    """Return the map coordinates of the outer corners, by the GeoTIFF standard's formulas."""
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        height, width = page.shape
        corners = np.array([[0, 0], [width, height]]) - 0.5 * (page.tags[KEY_DIRECTORY].value[-1] == 2)
        if TRANSFORMATION in page.tags:
            matrix = np.reshape(page.tags[TRANSFORMATION].value, (4, 4))
            return corners @ matrix[:2, :2].T + matrix[:2, 3]
        column, row, _, x, y, _ = page.tags[TIEPOINTS].value
        return (corners - [column, row]) * page.tags[PIXEL_SCALE].value[:2] * [1, -1] + [x, y]


@pytest.mark.parametrize("raster_type", [1, 2])
@pytest.mark.parametrize(
    "tags",
    [
        {PIXEL_SCALE: (10, 20, 0), TIEPOINTS: (1, 2, 0, 5e5, 4e6, 0)},
        {TRANSFORMATION: (8, 6, 0, 5e5, 6, -8, 0, 4e6, 0, 0, 0, 0, 0, 0, 0, 1)},
    ],
)
def test_an_upscaled_geotiff_covers_the_same_ground(cli, model, tags, raster_type):
    extra_tags = [(code, "d", len(value), value, True) for code, value in tags.items()]
    extra_tags.append((KEY_DIRECTORY, "H", 8, (1, 1, 0, 1, 1025, 0, 1, raster_type), True))
    tifffile.imwrite("map.tif", random_images(1, (8, 10))[0], extratags=extra_tags)
    cli("upscale", model, "--image", "map.tif", *UPSCALE)
    np.testing.assert_allclose(locate_corners("upscaled.tif"), locate_corners("map.tif"), rtol=1e-12)


@pytest.mark.parametrize(("dtype", "nodata"), [("u1", 0), ("u2", 0), ("i2", -9999), ("f4", -9999)])
def test_no_data_stays_where_it_was(cli, model, dtype, nodata):
    image = random_images(1, (12, 12))[0].clip(1).astype(dtype)
    image[8:], image[:3] = 1, nodata
    tifffile.imwrite("map.tif", image, extratags=[(NODATA, "s", 0, str(nodata), True)])
    cli("upscale", model, "--image", "map.tif", *UPSCALE)
    with tifffile.TiffFile("upscaled.tif") as result:
        assert (result.pages.first.nodata, result.pages.first.dtype) == (nodata, dtype)
        assert np.array_equal(result.asarray() == nodata, np.kron(image == nodata, np.ones((2, 2))))


@pytest.mark.parametrize("output", ["out.png", "out.tif"])
@pytest.mark.parametrize("source", ["in.jpg", "in.tif", "in.png"])
def test_exif_is_kept_without_the_orientation_that_was_applied(cli, model, source, output):
    exif = Image.Exif()
    exif.update({Base.Copyright: "CC BY 4.0", Base.Orientation: 6, Base.ImageDescription: "A harbor"})
    exif[IFD.Exif] = {Base.DateTimeOriginal: "2020:06:19 10:00:00", Base.FNumber: 2.8}
    exif[IFD.GPSInfo] = {GPS.GPSLatitudeRef: "N", GPS.GPSLatitude: (48.0, 51.0, 30.0)}
    image = random_images(1, (8, 12))[0]
    Image.fromarray(image.astype(np.uint16) * 257 if source == "in.png" else image).save(
        source, exif=exif.tobytes(), dpi=(300, 300)
    )
    cli("upscale", model, "--image", source, "--output", output, *UPSCALE)
    with Image.open(output) as result:
        kept = result.getexif()
        assert result.size == (16, 24) and Base.Orientation not in kept
        assert result.info["dpi"] == pytest.approx((600, 600), abs=0.1)
        assert kept[Base.Copyright] == "CC BY 4.0"
        assert kept.get_ifd(IFD.Exif)[Base.DateTimeOriginal] == "2020:06:19 10:00:00"
        assert kept.get_ifd(IFD.GPSInfo)[GPS.GPSLatitude] == (48, 51, 30)


def test_a_dicom_slice_keeps_its_pixel_spacing(cli, model):
    scan = pydicom.dcmread(DICOM / "CT_small.dcm")
    scan.PixelSpacing, scan.Rows, scan.Columns = [0.5, 0.25], 8, 8
    scan.PixelData = scan.PixelData[:128]
    scan.save_as("scan.dcm")
    cli("denoise", model, "--image", "scan.dcm", "--sigma", 5)
    with tifffile.TiffFile("denoised.tif") as result:
        assert result.pages.first.get_resolution(unit="millimeter") == pytest.approx((4, 2))


def test_upscaling_leaves_no_fringe_of_the_hidden_color(pipe):
    is_disc = np.hypot(*np.mgrid[-8:8, -8:8]) < 5
    sprite = Image.fromarray(np.repeat(is_disc[..., None] * np.uint8(255), 4, 2))
    (result,) = pipe.upscale(sprite, num_inference_steps=2).images
    (expected,) = pipe.upscale(Image.new("RGB", sprite.size, "white"), num_inference_steps=2).images
    alpha = np.asarray(result)[..., 3]
    is_edge = (alpha > 0) & (alpha < 255)
    assert np.asarray(result)[is_edge, :3].mean() == pytest.approx(np.asarray(expected)[is_edge].mean(), abs=8)


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_an_interrupted_directory_job_goes_on(cli, model, tmp_path, monkeypatch, flags):
    for index in range(3):  # Each size is a batch of its own.
        write_images(tmp_path / "in", [f"{index}.png"], (8, 8 + index, 3))
    command = ["denoise", model, "--image", "in", "--sigma", 20, *flags, "--output"]
    cli(*command, "whole")
    denoise, sizes = DDPMPaperPipeline.denoise, []

    def interrupt_once(pipe, images, **options):
        sizes.append(images[0].size[1])
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return denoise(pipe, images, **options)

    monkeypatch.setattr(DDPMPaperPipeline, "denoise", interrupt_once)
    with pytest.raises(SystemExit):
        cli(*command, "out")
    cli(*command, "out")
    assert sizes == [8, 9, 9, 10]
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("change", ["setting", "input", "output"])
def test_a_result_of_other_settings_or_files_is_not_taken_for_finished(cli, cli_error, model, tmp_path, change):
    write_images(tmp_path / "in", ["a.png"])
    command = ["denoise", model, "--image", "in", "--output", "out", "--sigma"]
    cli(*command, 20)
    if change != "setting":
        Image.new("RGB", (8, 8)).save("in/a.png" if change == "input" else "out/a.png")
    assert "exists" in cli_error(*command, 21 if change == "setting" else 20)


def test_all_unusable_files_are_listed_before_any_work(cli, cli_error, model, tmp_path):
    write_images(tmp_path / "in", ["good.png"], (24, 24, 3))
    write_images(tmp_path / "in", ["tiny.png"], (3, 3, 3))
    (tmp_path / "in" / "damaged.png").write_bytes(b"\x89PNG")
    (tmp_path / "in" / "truncated.png").write_bytes((tmp_path / "in" / "good.png").read_bytes()[:200])
    command = ["denoise", model, "--image", "in", "--output", "out"]
    message = cli_error(*command)
    assert all(word in message for word in ("tiny.png", "damaged.png", "truncated.png", "--skip-unreadable"))
    assert not list(tmp_path.glob("out/*.png"))
    cli(*command, "--skip-unreadable")
    assert [path.name for path in tmp_path.glob("out/*.png")] == ["good.png"]


def test_a_side_file_never_replaces_an_input(cli_error, model, tmp_path):
    np.save("x.npy", random_images(1)[0])
    write_images(tmp_path, ["x.png"])
    before = contents(tmp_path)
    assert "x.npy is an input" in cli_error(
        "anomaly-map", model, "--image", "x.npy", "--output", "x.png", "--overwrite"
    )
    assert contents(tmp_path) == before


@pytest.mark.parametrize("model_path", ["run", "run/checkpoints/step-000000002.safetensors"])
def test_compressed_files_outlive_further_training(cli, dataset, tmp_path, model_path):
    cli(*TRAIN, "--dataset", dataset, "--output-dir", "run", "--keep-checkpoints", 1)
    write_images(tmp_path, ["a.png"])
    cli("compress", model_path, "--image", "a.png", "--bytes", 30)
    cli("decompress", model_path, "--input", "compressed.ddpm", "--output", "before.png")
    cli("train", "--output-dir", "run", "--resume", "--max-steps", 4)
    shutil.move("run", "moved")
    cli("decompress", "moved", "--input", "compressed.ddpm", "--output", "after.png")
    assert np.array_equal(Image.open("after.png"), Image.open("before.png"))


def test_too_many_samples_are_refused(cli_error, model, pipe):
    assert "1000" in cli_error("denoise", model, "--image", "a.png", "--num-samples", 100_000)
    with pytest.raises(UserError, match="1000"):
        pipe.denoise(random_images(1)[0], 5, num_samples=100_000)
    with pytest.raises(UserError, match="at most 357"):
        pipe.denoise(np.zeros((1000, 1000, 3), np.uint8), 5, num_samples=1000)


def test_samples_do_not_depend_on_how_many_are_drawn_at_once(pipe, monkeypatch):
    def sample():
        return pipe.upscale(
            random_images(1)[0], num_samples=5, num_inference_steps=2, generator=seed(), output_type="np"
        )

    expected = sample()
    monkeypatch.setattr("ddpm_hf.restoration.batching.MAX_PIXELS_AT_ONCE", 2 * 128**2)
    np.testing.assert_allclose(sample().images, expected.images, atol=0.005)
