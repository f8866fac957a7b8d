"""Draws the 48×48 cards and portraits that the built-in model reads: one glyph to an 8×8 patch."""

import random
from collections.abc import Sequence
from functools import cache

from PIL import Image, ImageDraw, ImageFont

CELL = 8
COLUMNS = 6
SIDE = CELL * COLUMNS
FACE_BOX = (0, 4 * CELL, 2 * CELL, SIDE)


def random_colour(rng: random.Random, low: int = 0, high: int = 255) -> tuple[int, int, int]:
    return rng.randint(low, high), rng.randint(low, high), rng.randint(low, high)


@cache
def _glyph(character: str) -> Image.Image:
    mask = Image.new("L", (CELL, CELL))
    # Pillow's own bitmap font needs no file, and its capitals fit a cell.
    ImageDraw.Draw(mask).text((1, -2), character, fill=255, font=ImageFont.load_default_imagefont())
    return mask


def portrait(rng: random.Random) -> Image.Image:
    """Draw a 16×16 cartoon face."""
    image = Image.new("RGB", (2 * CELL, 2 * CELL), random_colour(rng, 170, 255))
    draw = ImageDraw.Draw(image)
    tone = rng.randint(90, 245)
    left = rng.randint(2, 4)
    draw.ellipse((1, 12, 14, 22), fill=random_colour(rng, 20, 220))
    draw.ellipse((left - 1, 0, 16 - left, rng.randint(7, 14)), fill=random_colour(rng, 0, 150))
    draw.ellipse((left, rng.randint(2, 4), 15 - left, 13), fill=(tone, tone * 4 // 5, tone * 2 // 3))
    eye_x, eye_y = rng.randint(5, 6), rng.randint(6, 8)
    draw.point([(eye_x, eye_y), (15 - eye_x, eye_y)], fill=random_colour(rng, 0, 70))
    mouth = rng.randint(6, 7)
    draw.line((mouth, 11, 15 - mouth, 11), fill=(150, 50, 50))
    return image


def card(lines: Sequence[str], face: Image.Image | None, rng: random.Random) -> Image.Image:
    """Draw up to four lines of six glyphs, above a portrait and a coloured band."""
    image = Image.new("RGB", (SIDE, SIDE), random_colour(rng, 215, 255))
    ink = random_colour(rng, 0, 60)
    for row, line in enumerate(lines):
        for column, character in enumerate(line):
            image.paste(ink, (column * CELL, row * CELL), _glyph(character))
    if face is not None:
        image.paste(face, FACE_BOX)
    ImageDraw.Draw(image).rectangle((19, 37, 45, 42), fill=random_colour(rng, 90, 220))
    return image


def enlarge(image: Image.Image, factor: int) -> Image.Image:
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)
