"""Each file gives the picture that it holds, whatever its depth, layout and tags."""

import io
import itertools
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from helpers import load, pixels, random_images
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_windowing

from ddpm_hf.data.decoding import Decoding, read_header, read_pixels
from ddpm_hf.data.window import Window, choose_window, measure_ranges

DICOM = Path(pydicom.__file__).parent / "data" / "test_files"
# What turns an upright picture into the stored one.
STORING = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90"}
STORING |= {7: "TRANSVERSE", 8: "ROTATE_270"}
RANGES = {"u1": (0, 255), "u2": (0, 65535), "u4": (0, 2**32 - 1), "i1": (-128, 127), "i2": (-32768, 32767)}
RANGES |= {"f2": (0, 1), "f4": (0, 1), "f8": (0, 1)}


def decoded(raw, window=None, background="white"):
    header = read_header(raw)
    shape = (header.channels, header.height, header.width)
    return read_pixels(raw, Decoding(shape, window and Window(*window), background)).transpose(1, 2, 0)


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def as_stored(picture, orientation):
    if orientation == 1:
        return picture
    bands = [
        Image.fromarray(band).transpose(Image.Transpose[STORING[orientation]]) for band in picture.transpose(2, 0, 1)
    ]
    return np.dstack(bands)


@settings(max_examples=300)
@given(
    size=st.tuples(st.integers(2, 40), st.integers(2, 40)),
    channels=st.sampled_from([1, 2, 3, 4, 5, 13]),
    kind=st.sampled_from(list(RANGES)),
    planar=st.booleans(),
    byteorder=st.sampled_from("<>"),
    compression=st.sampled_from([None, "lzw", "zlib", "zstd", "packbits"]),
    predictor=st.booleans(),
    tile=st.sampled_from([None, (16, 16)]),
    bigtiff=st.booleans(),
    orientation=st.integers(1, 8),
    inverted=st.booleans(),
)
def test_any_tiff_gives_its_picture(size, channels, kind, planar, orientation, inverted, predictor, **options):
    assume(not predictor or options["compression"] in ("lzw", "zlib", "zstd"))
    picture, inverted = random_images(1, (*size, channels))[0], inverted and channels == 1
    low, high = RANGES[kind]
    stored = as_stored(255 - picture if inverted else picture, orientation)
    values = low + stored * ((high - low) / 255)
    values = (values if kind[0] == "f" else values.round()).astype(kind)
    options |= {"predictor": predictor, "extratags": [(274, "H", 1, orientation, True)], "metadata": None}
    options["photometric"] = "rgb" if channels in (3, 4) else "miniswhite" if inverted else "minisblack"
    if channels > 1:
        options["planarconfig"] = "separate" if planar else "contig"
        options["extrasamples"] = [0] * (channels - (3 if channels in (3, 4) else 1))
    values = values[..., 0] if channels == 1 else values.transpose(2, 0, 1) if planar else values
    assert np.array_equal(decoded(tiff(values, **options), (low, high)), picture)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "jpeg"])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "YCbCr", "LAB"])
def test_an_ordinary_tiff_is_as_pillow_shows_it(mode, compression):
    if compression == "jpeg" and mode not in ("L", "RGB", "YCbCr"):
        pytest.skip("JPEG does not hold this mode")
    if (mode, compression) == ("YCbCr", "raw"):
        pytest.importorskip("PIL", minversion="13", reason="Pillow 12 cannot show this file")
    image = Image.fromarray(random_images(1, (16, 24, 4))[0])
    data = saved(
        image.convert(mode) if "A" in mode and mode != "LAB" else image.convert("RGB").convert(mode),
        "TIFF",
        compression=compression,
    )
    shown = Image.open(io.BytesIO(data))
    if shown.has_transparency_data:
        shown = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown.convert("RGBA"))
    # libtiff's conversion of YCbCr rounds in another way.
    assert np.abs(decoded(data) - np.asarray(shown.convert("RGB"), int)).max() <= (mode == "YCbCr")


@pytest.mark.parametrize("bits", [1, 2, 4, 12])
def test_packed_bits_fill_the_range(bits):
    values = np.array([[0, 2**bits - 1] * 4] * 4, "u2" if bits > 8 else "u1" if bits > 1 else bool)
    data = tiff(values, photometric="miniswhite", **{"bitspersample": bits} if bits > 1 else {})
    assert decoded(data, (0, 4095))[0, :2, 0].tolist() == [255, 0]


@pytest.mark.parametrize("kind", ["u1", "u2", "f4"])
@pytest.mark.parametrize(("extra", "red"), [("unassalpha", 0.8), ("assocalpha", 0.32)])
def test_alpha_counts_where_the_file_says_so(kind, extra, red):
    low, high = RANGES[kind]
    values = np.full((4, 4, 4), np.array([red, 0, 0, 0.4]) * high + (kind != "f4") * 0.5).astype(kind)
    found = decoded(tiff(values, photometric="rgb", extrasamples=[extra]), (low, high))
    assert found[0, 0].tolist() == pytest.approx([255 * (0.32 + 0.6), 153, 153], abs=1)


@pytest.mark.parametrize("kind", ["u2", "i2", "f4"])
def test_a_sensors_fourth_band_is_data_though_tifffile_calls_it_alpha(kind):
    bands = random_images(1, (8, 8, 4))[0]
    assert np.array_equal(decoded(tiff(bands.astype(kind) * 4), (0, 1020)), bands)


def test_alpha_is_reported_and_can_be_kept(tmp_path):
    Image.fromarray(picture := random_images(1, (8, 8, 4))[0]).save(tmp_path / "a.png")
    assert "--channels 4" in " ".join(load(tmp_path).describe())
    assert np.array_equal(pixels(load(tmp_path, channels=4).train)[0], picture * (picture[..., 3:] > 0))


def test_a_stack_is_not_taken_for_channels(tmp_path):
    assert read_header(tiff(random_images(50, (28, 24))))[:4] == (28, 24, 1, 50)
    np.save(tmp_path / "scans.npy", random_images(20, (16, 16)))
    assert load(tmp_path).train[:].shape == (20, 1, 16, 16)
    np.save(tmp_path / "scans.npy", random_images(1, (16, 16, 3))[0])
    assert load(tmp_path).train[:].shape == (1, 3, 16, 16)


def test_each_file_of_a_microscopes_set_gives_its_own_picture(tmp_path):
    planes = random_images(2, (8, 8))
    parts = "".join(
        f'<TiffData FirstT="{t}" IFD="0" PlaneCount="1"><UUID FileName="{t}.ome.tif">urn:uuid:{t}</UUID></TiffData>'
        for t in range(2)
    )
    sizes = 'DimensionOrder="XYCZT" Type="uint8" SizeX="8" SizeY="8" SizeC="1" SizeZ="1" SizeT="2"'
    for t, plane in enumerate(planes):
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{t}"><Image><Pixels {sizes}>{parts}</Pixels></Image></OME>'
        (tmp_path / f"{t}.ome.tif").write_bytes(tiff(plane, description=xml, metadata=None))
    assert np.array_equal(pixels(load(tmp_path).train)[..., 0], planes)


def test_the_channels_of_a_microscopes_stack_are_found():
    stack = random_images(3, (2, 5, 8, 12)).astype(np.uint16)
    for options in ({"imagej": True}, {"ome": True}):
        data = tiff(stack, metadata={"axes": "TZCYX"}, **options)
        assert (
            np.array_equal(decoded(data, (0, 255)), stack[0, 0].transpose(1, 2, 0)) and read_header(data).page_count > 1
        )
    bands = random_images(1, (10, 12, 5))[0]
    assert np.array_equal(decoded(tiff(bands)), bands) and read_header(tiff(bands)).page_count == 1
    pages = tiff(stack[0, 0], photometric="minisblack")
    assert np.array_equal(decoded(pages, (0, 255))[..., 0], stack[0, 0, 0]) and read_header(pages).page_count > 1


@pytest.mark.parametrize("name", ["band-by-band.tif", "rgb-and-infrared.tif"])
def test_real_satellite_tiffs(real_data, name):
    folder = real_data / "images" / "tiff"
    expected = np.asarray(Image.open(folder / "expected.png"), int)
    assert np.abs(pixels(load(folder / name, channels=3).train)[0] - expected).max() <= 1
    assert load(folder / name).train.shape[0] == (4 if "infrared" in name else 3)


@pytest.mark.parametrize("channels", [2, 4, 5, 13])
@pytest.mark.parametrize("first", [False, True])
def test_an_arrays_channels_are_all_data(tmp_path, channels, first):
    images = random_images(3, (16, 16, channels))
    np.save(tmp_path / "a.npy", images.transpose(0, 3, 1, 2) if first else images)
    assert np.array_equal(pixels(load(tmp_path / "a.npy").train), images)
    if channels > 3:
        assert np.array_equal(pixels(load(tmp_path / "a.npy", channels=3).train), images[..., :3])
        small = pixels(load(tmp_path / "a.npy", resolution=8).train)
        assert np.array_equal(small[0, ..., -1], ImageOps.fit(Image.fromarray(images[0, ..., -1]), (8, 8), 1))


def test_channels_that_cannot_be_had_are_refused(tmp_path):
    np.save(tmp_path / "deep.npy", random_images(1, (8, 8, 33)))
    with pytest.raises(ValueError, match="limit is 32"):
        load(tmp_path / "deep.npy")
    (tmp_path / "deep.npy").unlink()
    for channels in (3, 5):
        np.save(tmp_path / f"{channels}.npy", random_images(1, (8, 8, channels))[0])
    with pytest.raises(ValueError, match="--channels 3"):
        load(tmp_path)
    with pytest.raises(ValueError, match=r"3\.npy \(it has 3 channel"):
        load(tmp_path, channels=5)


def test_a_hot_pixel_does_not_spoil_the_scale(tmp_path):
    scans = np.random.default_rng(0).integers(0, 1000, (12, 16, 16), np.uint16)
    scans[3, 4, 5] = 65535
    for index, scan in enumerate(scans):
        (tmp_path / f"{index:02d}.png").write_bytes(imagecodecs.png_encode(scan))
    data = load(tmp_path)
    assert np.array_equal(pixels(data.train)[..., 0], (scans * (255 / 1023)).round().clip(max=255))
    assert "0 is black and 1023 is white" in " ".join(data.describe())
    chosen = load(tmp_path, window=(100, 610))
    assert np.abs(pixels(chosen.train)[..., 0] - ((scans - 100.0) / 2).clip(0, 255)).max() <= 0.5
    assert "12 image(s) reach past" in " ".join(chosen.describe())


@pytest.mark.parametrize("low", [0, -1])
@pytest.mark.parametrize("kind", ["f2", "f4", ">f8"])
def test_floats_keep_their_range_even_if_they_do_not_fill_it(tmp_path, low, kind):
    images = random_images(4) // 4 + 100
    np.save(tmp_path / "a.npy", (low + images * ((1 - low) / 255)).astype(kind))
    assert np.array_equal(pixels(load(tmp_path / "a.npy").train), images)


@pytest.mark.parametrize(
    ("values", "window"),
    [
        ((20, 4000), (0, 4095)),
        ((120, 2100), (120, 2100)),
        ((30, 150), (0, 255)),
        ((0, 20), (0, 20)),
        ((-900, 950), (-900, 950)),
    ],
)
def test_a_formats_range_is_kept_only_if_it_is_filled(values, window):
    assert choose_window(*values) == window


@given(st.floats(-1e6, 1e6), st.floats(10, 1e5), st.sampled_from([np.nan, np.inf, 1e30, -1e30]))
def test_any_units_give_a_picture_with_contrast(offset, span, outlier):
    values = offset + span * np.linspace(0, 1, 1024).reshape(32, 32, 1)
    values[5, 5] = outlier
    found = np.delete(
        choose_window(*measure_ranges(np.atleast_3d(values)).pool()).to_bytes(values).ravel(), 165
    ).astype(int)
    assert (np.diff(found) >= 0).all() and np.ptp(found) >= 63 and np.isin(found, [0, 255]).mean() < 0.02


@pytest.mark.parametrize(("value", "tag"), [(-9999, "-9999"), (np.finfo("f4").min, "-3.40282e+38")])
def test_no_data_is_black_and_does_not_count(tmp_path, value, tag):
    heights = np.linspace(2000, 2255, 256, dtype="f4").reshape(16, 16)
    heights[4:12] = value
    (tmp_path / "a.tif").write_bytes(tiff(heights, extratags=[(42113, "s", 0, tag, True)]))
    found = load(tmp_path).train
    assert found.window == (2003, 2252) and not pixels(found)[0, 4:12].any()


@pytest.mark.parametrize("name", ["CT_small.dcm", "MR_small.dcm", "MR_small_bigendian.dcm", "MR_small_RLE.dcm"])
def test_dicom_agrees_with_pydicoms_rendering(name):
    dataset = pydicom.dcmread(DICOM / name)
    dataset.WindowCenter, dataset.WindowWidth, dataset.VOILUTFunction = 240, 800, "LINEAR_EXACT"
    shown = apply_windowing(np.append(apply_modality_lut(dataset.pixel_array, dataset), [-1e6, 1e6]), dataset)
    expected = 255 * (shown[:-2] - shown[-2]) / (shown[-1] - shown[-2])
    assert np.abs(pixels(load(DICOM / name, window="-160,640").train).ravel() - expected).max() < 0.51


def test_dicom_tags_are_honoured_whatever_the_file_is_called(tmp_path):
    dataset = pydicom.dcmread(DICOM / "MR_small.dcm")
    dataset.save_as(tmp_path / "IM0001")
    (tmp_path / "plan").write_bytes((DICOM / "rtplan.dcm").read_bytes())
    plain = pixels(load(tmp_path).train).ravel()
    dataset.PhotometricInterpretation = "MONOCHROME1"
    dataset.save_as(tmp_path / "IM0001")
    assert np.corrcoef(plain, pixels(load(tmp_path).train).ravel())[0, 1] < -0.99
    colour = pydicom.dcmread(DICOM / "examples_palette.dcm")
    expected = apply_color_lut(colour.pixel_array, colour) / 257
    assert np.abs(decoded(str(DICOM / "examples_palette.dcm"), (0, 65535)) - expected).max() < 0.51


def test_dicom_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setattr("ddpm_hf.data.formats.dicom.find_spec", lambda name: None)
    (tmp_path / "IM0001").write_bytes((DICOM / "CT_small.dcm").read_bytes())
    with pytest.raises(ValueError, match=r"\.\[dicom\]"):
        load(tmp_path)


@pytest.mark.parametrize("in_folder", [False, True])
@pytest.mark.parametrize(
    ("name", "way_out"),
    [
        ("brain.nii.gz", "nibabel"),
        ("train-images-idx3-ubyte", "idx2numpy"),
        ("data_batch_1", "pickle"),
        ("images.pkl", "pickle"),
        ("cells.czi", "Fiji"),
        ("images.tar.gz", "unpack"),
        ("phone.HEIC", "ImageMagick"),
        ("camera.NEF", "darktable"),
    ],
)
def test_a_format_that_is_not_read_is_named(cli_error, tmp_path, name, way_out, in_folder):
    (tmp_path / name).write_bytes(tiff(random_images(1)[0]) if "NEF" in name else b"\x80\x04 something else")
    assert way_out in cli_error("inspect", "--dataset", tmp_path if in_folder else tmp_path / name)


# Their primaries in XYZ, under the white of D50.
SRGB = np.array([[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]])
DISPLAY_P3 = np.array([[0.51512, 0.29198, 0.15710], [0.24120, 0.69225, 0.06657], [-0.00105, 0.04189, 0.78407]])


def profile_with(primaries):
    data = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, primary in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries.T, strict=True):
        (start,) = struct.unpack_from(">I", data, data.index(tag) + 4)
        struct.pack_into(">3i", data, start + 8, *(primary * 65536).round().astype(int))
    return bytes(data)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "16-bit TIFF"])
def test_a_wide_gamut_becomes_srgb_and_srgb_stays(kind):
    def file(picture, primaries):
        if kind == "16-bit TIFF":
            return tiff(picture * np.uint16(257), iccprofile=profile_with(primaries))
        return saved(Image.fromarray(picture), kind, icc_profile=profile_with(primaries), lossless=True)

    picture = np.array(list(itertools.product([70, 120, 170, 220], repeat=3)), np.uint8).reshape(8, 8, 3)
    linear = ((picture / 255 + 0.055) / 1.055) ** 2.4 @ np.linalg.solve(DISPLAY_P3, SRGB).T
    wide = (255 * (1.055 * linear ** (1 / 2.4) - 0.055)).round().astype(np.uint8)
    assert np.abs(wide - picture.astype(int)).max() > 16
    assert np.abs(decoded(file(wide, DISPLAY_P3), (0, 65535)) - picture.astype(int)).max() <= 2
    assert np.array_equal(decoded(file(picture, SRGB), (0, 65535)), picture)


def test_inpainting_keeps_a_profile_and_paints_in_its_colours(cli, model, tmp_path):
    wide = Image.fromarray(random_images(1)[0] // 2 + 64)
    wide.save(tmp_path / "wide.png", icc_profile=profile_with(DISPLAY_P3))
    Image.fromarray(decoded(str(tmp_path / "wide.png"))).save(tmp_path / "plain.png")
    Image.fromarray(mask := np.arange(64).reshape(8, 8) < 32).save(tmp_path / "mask.png")
    for name in ("wide", "plain"):
        files = [
            "--image",
            tmp_path / f"{name}.png",
            "--mask",
            tmp_path / "mask.png",
            "--output",
            tmp_path / f"{name}-out.png",
        ]
        cli("inpaint", model, *files, "--steps", 3)
    assert np.array_equal(np.asarray(Image.open(tmp_path / "wide-out.png"))[~mask], np.asarray(wide)[~mask])
    assert (
        np.abs(decoded(str(tmp_path / "wide-out.png")) - decoded(str(tmp_path / "plain-out.png")).astype(int)).mean()
        < 1
    )
