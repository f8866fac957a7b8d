"""Turns what a row says of an image, be it a path, a `data:` URI or bytes, into a picture."""

import base64
import hashlib
import io
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from PIL import Image

from trainables.data.documents import image_path
from trainables.data.pictures import (
    MAX_PIXELS,
    Picture,
    find_unusable,
    hash_pictures,
    looks_like_image,
    read_image,
)
from trainables.errors import InputError

Source = Path | bytes
_ADDRESS = re.compile(
    r"(?!file:)[a-z][a-z0-9+.-]+://|file://(?!/|localhost/)\w+\.\w+\.|//|\\\\", re.IGNORECASE
)
_URI = re.compile(r"(data|file|https?):\S", re.IGNORECASE)
BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/=\s-]{40,}")  # how PNG, JPEG, GIF and WebP begin


@dataclass(frozen=True)
class EmbeddedPicture(Picture):
    """An image that lies in the data file itself."""

    data: bytes = field(default=b"", compare=False, repr=False)

    def source(self) -> Image.Image:
        return read_image("A row of the data", io.BytesIO(self.data))


def is_source(value: Any) -> bool:
    """Return whether the value can only be an image, or say where one is."""
    if isinstance(value, dict):
        return any(map(is_source, value.values()))
    if isinstance(value, str):
        return looks_like_image(value) or bool(_URI.match(value) or BASE64.fullmatch(value))
    return isinstance(value, bytes)


def locate(image: Any, folder: Path, within: Path) -> Source:
    """Return the image's file or bytes, or raise ValueError with a cause that does not name it."""
    if isinstance(image, dict):  # OpenAI's {"url"}, Hugging Face's {"bytes", "path"}, Anthropic's {"data"}
        image = image.get("bytes") or image.get("url") or image.get("path") or image.get("data")
    if isinstance(image, bytes):
        return image
    if not isinstance(image, str):
        raise ValueError("an image must be a path, a data: URI or bytes.")
    name = image.strip()
    if name[:5].lower() == "data:":
        header, _, payload = name.partition(",")
        return _from_base64(unquote(payload)) if "base64" in header.lower() else unquote_to_bytes(payload)
    if BASE64.fullmatch(name):
        return _from_base64(name)
    if _ADDRESS.match(name):
        raise ValueError("an image is a network address, and nothing is fetched. Save it beside the data.")
    if name[:5].lower() == "file:":
        name = unquote(re.sub(r"file:(//(localhost(?=/))?)?", "", name, count=1, flags=re.IGNORECASE))
    return _file(name, folder, within)


def _from_base64(text: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(text + "==")  # it takes either alphabet, and spare padding
    except ValueError:
        raise ValueError("an embedded image is not valid base64.") from None


def _file(name: str, folder: Path, within: Path) -> Path:
    file = folder / image_path(folder, name, within)
    # Unlike Path.exists, this does not raise on a name that is too long.
    if os.path.exists(file):  # noqa: PTH110
        return file
    # LLaVA's scripts take the images' folder apart, and it is most often `images`.
    for root in (folder / "images", within):
        if os.path.exists(root / name.replace("\\", "/")):  # noqa: PTH110
            return root / image_path(root, name, within)
    return file


def as_pictures(sources: Iterable[Source], decode: bool) -> tuple[dict[Source, Picture], dict[Source, str]]:
    """Return the picture of each source that can be used, and the cause for each other."""
    distinct = list(dict.fromkeys(sources))
    files = [source for source in distinct if isinstance(source, Path)]
    causes: dict[Source, str] = dict(find_unusable(files, decode).items())
    files = [file for file in files if file not in causes]
    pictures: dict[Source, Picture] = dict(zip(files, hash_pictures(files), strict=True))
    for data in (source for source in distinct if isinstance(source, bytes)):
        # The hash is that of the same image in a file.
        picture = EmbeddedPicture(hashlib.sha256(data).hexdigest()[:16], data=data)
        if cause := _embedded_fault(picture, decode):
            causes[data] = cause
        else:
            pictures[data] = picture
    return pictures, causes


def _embedded_fault(picture: EmbeddedPicture, decode: bool) -> str | None:
    try:
        with Image.open(io.BytesIO(picture.data)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
        if decode:
            picture.source()
    except Image.DecompressionBombError:
        return f"has more than the limit of {MAX_PIXELS:,} pixels"
    except (OSError, ValueError):
        return "is not an image"
    except InputError:
        return "is damaged"
    return None
