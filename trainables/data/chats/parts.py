"""Reads the content of a turn: its text as it was trained on, and its images."""

import json
import re
from typing import Any

from trainables.data.chats.images import is_source
from trainables.data.pictures import IMAGE
from trainables.data.text import as_text

MARKER = "<image>"
_INLINE = r"<img>([^<>\n]+)</img>"  # as Qwen-VL and ms-swift name an image
# LLaVA sets its mark off by a line end, which chat templates add by themselves.
_LLAVA_MARKS = re.compile(f"{MARKER}\n?|\n{MARKER}$|{_INLINE}")
_MARKS = re.compile(f"{MARKER}|{_INLINE}")
_HALF_EMOJI = re.compile("[\ud800-\udfff]")
_SOURCES = ("image", "image_url", "url", "path", "base64")


def plain(value: Any) -> str:
    """Return text as it is, and any other value as its JSON."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    # Mail programs leave IMAGE where an attachment was, and half of an emoji cannot be tokenised.
    return str(text) if text.isascii() else _HALF_EMOJI.sub("\ufffd", text.replace(IMAGE, ""))


def read_content(content: Any, images: list[Any], is_llava: bool = False, is_answer: bool = False) -> str:
    """Return the text. Each image adds its source to `images`, or None if the record lists it apart."""
    if isinstance(content, str) and "<im" not in content:
        return plain(content)
    parts = content if isinstance(content, list) else [content]
    kinds = list(map(kind_of, parts))

    def placed(mark: re.Match[str]) -> str:
        if mark[1] is None and "image" in kinds:
            return ""  # the parts place the images
        if mark[1] is not None and (is_answer or not (is_source(mark[1]) or "/" in mark[1])):
            return mark[0]  # it is talk of HTML
        images.append(mark[1])
        return IMAGE

    text = ""
    for part, kind in zip(parts, kinds, strict=True):
        if kind == "image":
            images.append(_source(part))
            text += IMAGE
            continue
        if kind == "text" and isinstance(part, dict):
            part = part.get("text") or part.get("value") or part.get("content")
        if part is not None:
            text += (_LLAVA_MARKS if is_llava else _MARKS).sub(placed, plain(part))
    return text


def _source(part: dict[str, Any]) -> Any:
    usual = next(filter(None, map(part.get, _SOURCES)), None)
    return usual or next(filter(is_source, part.values()), None)


def kind_of(part: Any) -> str:
    """Return whether a part of a turn is text, an image, a tool's part, or data that stands for its JSON."""
    if not isinstance(part, dict):
        return "text"
    kind = as_text(part.get("type")).lower().removeprefix("input_").removeprefix("output_")
    if not kind and len(part) == 1:
        kind = next(iter(part))
    if kind in ("image", "image_url", "image_path", "image_file", "image_base64"):
        return "image"
    if kind in ("video", "video_url", "audio", "audio_url", "file", "document"):
        raise ValueError(f"a turn has a part of type {kind}, and only text and images are read.")
    if kind.startswith(("tool", "function")):
        return "tool"
    return "text" if kind == "text" else "data"
