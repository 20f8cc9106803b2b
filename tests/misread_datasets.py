"""Datasets that format version 2 misread. Each function writes one, and returns the settings that read it."""

import imagecodecs
import numpy as np
import tifffile
from helpers import random_images, write_images
from PIL import Image

NAMES = [f"{index}.png" for index in range(4)]


def write_masks_and_stack(root):
    write_images(root, NAMES)
    for index in range(4):
        Image.fromarray(np.tri(8, k=index, dtype=bool)).save(root / f"{index}_mask.png")
    tifffile.imwrite(root / "stack.tif", random_images(5, number=1))
    return {"dataset": root}


def write_label_pairs(root):
    write_images(root / "images", NAMES, (16, 16, 3))
    (root / "labels").mkdir()
    for index, name in enumerate(NAMES):
        Image.fromarray(np.tri(16, k=index, dtype=np.uint8) * 3).save(root / "labels" / name)
    return {"dataset": root / "images", "input_dataset": root / "labels", "resolution": 8}


def write_label_targets(root):
    settings = write_label_pairs(root)
    return settings | {"dataset": settings["input_dataset"], "input_dataset": settings["dataset"]}


def write_signed_labels(root):
    write_images(root, NAMES)
    (root / "metadata.csv").write_text("file_name,label\n0.png,-1\n1.png,1\n2.png,NA\n3.png,кошка\n", "cp1251")
    return {"dataset": root, "labelled": True}


def write_untagged_no_data(root):
    root.mkdir()
    for index, image in enumerate(random_images(4, (8, 8)) / np.float32(255)):
        image[0] = -9999 if index == 1 else image[0]
        tifffile.imwrite(root / f"{index}.tif", image)
    return {"dataset": root, "window": "-9999,1"}


def write_sprites(root):
    write_images(root, NAMES, (8, 8, 4))
    return {"dataset": root, "channels": 4, "resolution": 4}


def write_12_bit_jpeg_2000(root):
    root.mkdir()
    (root / "0.jp2").write_bytes(imagecodecs.jpeg2k_encode(random_images(1)[0] * np.uint16(16), codecformat="jp2"))
    return {"dataset": root}


def write_named_array(root):
    root.mkdir()
    np.savez(root / "data.npz", train_images=random_images(120), val_images=random_images(3, number=1))
    return {"dataset": root / "data.npz", "image_column": "train_images"}
