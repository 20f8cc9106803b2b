"""From a path, bytes or an array to the reader for it."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib.format import MAGIC_PREFIX
from PIL import Image, UnidentifiedImageError

from ddpm_hf.data.formats import dicom, tiff
from ddpm_hf.data.formats.array import from_array, from_npy
from ddpm_hf.data.formats.foreign import CAMERA_RAW, describe_foreign
from ddpm_hf.data.formats.pillow import from_image, open_pillow
from ddpm_hf.data.formats.stored import TOO_LARGE, Stored, Unreadable, Unsupported, Values
from ddpm_hf.data.zips import Member


class InMode(NamedTuple):
    """A picture that is to be converted to a mode of Pillow's, as `datasets.Image(mode=...)` asks."""

    raw: Raw
    mode: str


class Transformed(NamedTuple):
    """An image to which `transform` is applied when it is opened, and so on the decoding threads."""

    raw: Raw
    transform: Callable[[Stored], Stored]


type Raw = str | bytes | Member | np.ndarray | Image.Image | Values | InMode | Transformed | Unreadable | None


@contextmanager
def opened(raw: Raw) -> Iterator[Stored]:
    """Whatever goes wrong inside the block becomes `Unreadable`."""
    with translate_errors(raw), _open(raw) as stored:
        yield stored


@contextmanager
def translate_errors(raw: Raw) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Unreadable, MemoryError:
        raise
    except Image.DecompressionBombError:
        raise Unsupported(TOO_LARGE) from None
    except UnidentifiedImageError:
        kind = describe_foreign(_name(raw)) or "damaged, or in a format that cannot be read"
        raise Unreadable(f"it is {kind}") from None
    except Exception as error:  # Decoders raise anything from SyntaxError to struct.error.
        raise Unreadable(str(error) or "it is damaged") from None


def read_pages(raw: Raw, page_count: int) -> Iterator[Raw]:
    """Yield each page of a stack, decoded, from one pass over the file. A page that fails is yielded as its error."""
    if page_count == 1:
        yield raw
        return
    with ExitStack() as stack:
        with translate_errors(raw):
            open_page = stack.enter_context(_open(raw)).open_page
        assert open_page is not None
        for index in range(page_count):
            page: Raw
            try:
                with translate_errors(raw):
                    page = open_page(index).load()
            except Unreadable as error:
                page = error
            yield page


def _open(raw: Raw) -> AbstractContextManager[Stored]:
    match raw:
        case None:
            raise Unreadable("the row has no image")
        case Unreadable():
            raise raw
        case Transformed():
            return _open_transformed(raw)
        case np.ndarray():
            return nullcontext(from_array(raw))
        case Image.Image():
            return nullcontext(from_image(raw.copy()))  # Decoding turns it in place.
        case Values():
            return nullcontext(Stored.of(raw))
        case InMode():
            return _converted(raw)
        case _:
            return _open_file(raw)


@contextmanager
def _open_transformed(image: Transformed) -> Iterator[Stored]:
    with _open(image.raw) as stored:
        yield image.transform(stored)


@contextmanager
def _open_file(raw: str | bytes | Member) -> Iterator[Stored]:
    name = _name(raw).lower()
    if name.endswith(CAMERA_RAW):  # Most are TIFFs, whose first picture is a thumbnail.
        raise Unsupported(f"it is {describe_foreign(name)}")
    with open_binary(raw) as file:
        start = file.read(len(MAGIC_PREFIX))
        file.seek(0)
        reader: AbstractContextManager[Stored]
        if is_dicom(file, raw):  # Its first bytes may be those of a TIFF.
            reader = nullcontext(dicom.open_dicom(file))
        elif start.startswith(tiff.SIGNATURES):
            reader = tiff.open_tiff(file)
        elif start.startswith(MAGIC_PREFIX):
            reader = nullcontext(from_npy(file))
        else:
            reader = open_pillow(file)
        with reader as stored:
            yield stored


def is_dicom(file: IO[bytes], raw: Raw) -> bool:
    file.seek(dicom.SIGNATURE_START)
    signature = file.read(len(dicom.SIGNATURE))
    file.seek(0)
    return signature == dicom.SIGNATURE or _name(raw).lower().endswith(".dcm")


def open_binary(raw: str | bytes | Member) -> IO[bytes]:
    if isinstance(raw, str):
        return Path(raw).open("rb")
    return io.BytesIO(raw.read() if isinstance(raw, Member) else raw)


def _name(raw: Raw) -> str:
    if isinstance(raw, Transformed):
        return _name(raw.raw)
    return raw.name if isinstance(raw, Member) else raw if isinstance(raw, str) else ""


@contextmanager
def _converted(wanted: InMode) -> Iterator[Stored]:
    with _open(wanted.raw) as stored:
        if stored.is_deep:  # Pillow would clip it to white.
            yield stored
            return
        image = stored.load()
        if isinstance(image, Values):
            light = image.light
            image = Image.fromarray(light[..., 0] if light.shape[2] == 1 else light)
        yield from_image(image.convert(wanted.mode))
