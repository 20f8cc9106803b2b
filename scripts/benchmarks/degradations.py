"""Degradations of uint8 images of shape (N, H, W, C) that several sections apply."""

import io

import numpy as np
from PIL import Image


def quantize(values: np.ndarray) -> np.ndarray:
    return values.round().clip(0, 255).astype(np.uint8)


def recompress(images: np.ndarray, file_format: str, quality: int) -> np.ndarray:
    decoded = []
    for image in images:
        file = io.BytesIO()
        Image.fromarray(image.squeeze()).save(file, file_format, quality=quality)
        decoded.append(np.asarray(Image.open(file)))
    return np.stack(decoded).reshape(images.shape)
