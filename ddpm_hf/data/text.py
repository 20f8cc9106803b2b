"""Decoding text whose encoding is not declared."""

import chardet

from ddpm_hf.config.spelling import get_logger

logger = get_logger(__name__)


def decode_text(data: bytes, description: str) -> str:
    """Decode `data`, and name a legacy encoding in the log, since a few words may not determine it."""
    # The code pages of DOS and mainframes would win many ties with those that spreadsheets write today.
    detected = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data) + 1)
    encoding = detected["encoding"] or "utf-8"  # None means that the data is not text.
    if not encoding.lower().startswith(("utf", "ascii")):
        logger.warning("%s is read as %s. If names look garbled, save it as UTF-8.", description, encoding)
    return data.decode(encoding, "replace")
