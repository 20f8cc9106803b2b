"""Formats that are not read, each with its way out."""

import re

CAMERA_RAW = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef")
# Among other pictures, these are named as unreadable, and not passed over as stray files.
PICTURES = (*CAMERA_RAW, ".heic", ".heif", ".jxl", ".svg", ".exr")
_ADVICE = {
    "|".join(map(re.escape, CAMERA_RAW)): "a camera's raw file; develop it to TIFF or JPEG, for example with darktable",
    r"\.(heic|heif|jxl|svg|exr|pdf)": "HEIC, JPEG XL, SVG, EXR or PDF; convert it to PNG, for example with ImageMagick",
    r"\.nii(\.gz)?": "NIfTI; save its slices with numpy.save('slices.npy', nibabel.load(path).get_fdata().T)",
    r"(ubyte|\.idx)(\.gz)?": "an idx file; gunzip it, and numpy.save what idx2numpy.convert_from_file(path) gives",
    r"\.(pkl|pickle|pt|pth|joblib)|_batch(_\d+)?": (
        "a pickle, which can run code and is never opened; if you trust it, load it and numpy.save its images"
    ),
    r"\.npz": "an archive of arrays; point --dataset at it",
    r"\.(h5|hdf5)": "HDF5; read its images with h5py, and numpy.save them",
    r"\.mat": "a MATLAB file; read its images with scipy.io.loadmat, and numpy.save them",
    r"\.(czi|nd2|lif|oib|ims|dm[34])": "a microscope's own format; export it as TIFF, for example with Fiji",
    r"\.(nrrd|mh[ad]|mrc)": "a volume; read it with SimpleITK, and numpy.save its slices",
    r"\.fits?": "FITS; read it with astropy.io.fits.getdata, and numpy.save it",
    r"\.(mp4|mov|avi|mkv|webm)": "a video; save its frames with ffmpeg -i VIDEO frames/%06d.png",
    r"\.(tar|tgz|tar\.(gz|bz2|xz)|7z|rar)": "an archive other than zip; unpack it",
}


def describe_foreign(name: str) -> str | None:
    """What the file with this name is, and how to convert it."""
    return next((advice for ending, advice in _ADVICE.items() if re.search(f"(?:{ending})$", name.lower())), None)
