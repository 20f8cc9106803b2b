"""One picture that the user named."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ddpm_hf.config.spelling import get_logger
from ddpm_hf.data.decoding import Decoding, read_header, read_pixels
from ddpm_hf.data.formats import Unreadable
from ddpm_hf.data.window import BYTES, Ranges, Window
from ddpm_hf.errors import UserError
from ddpm_hf.images import Shape

logger = get_logger(__name__)


def read_picture(
    path: Path,
    shape: Shape,
    *,
    background: str = "white",
    window: Callable[[Ranges], Window],
) -> Tensor:
    """As uint8 of `shape`. `window` is asked for only if the picture's values are not bytes."""
    try:
        header = read_header(str(path))
        if header[:2] != shape[1:]:
            logger.info("%s is resized and cropped about the centre to %dx%d.", path, *shape[1:])
        chosen = BYTES
        if header.deep:
            chosen = window(Ranges(*np.reshape(header.ranges, (-1, 3)).T))
            logger.info("In %s, %s.", path, chosen.describe())
        keeps_alpha = header.alpha and shape[0] == header.channels + 1
        return torch.tensor(read_pixels(str(path), Decoding(shape, chosen, background, keeps_alpha=keeps_alpha)))
    except Unreadable as error:
        raise UserError(f"Cannot use {path}: {error}.") from None
