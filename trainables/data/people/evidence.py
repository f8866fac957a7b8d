"""Draws a fictitious person's faces, fingerprints, documents and photo with a related person."""

import random

from PIL import Image, ImageDraw, ImageEnhance

from trainables.data import drawing
from trainables.data.people.profiles import Profile
from trainables.keys import rng_for

# Each document's stem in the release, and what it shows below the name.
_DOCUMENTS = {
    "B": ("ID Number", "Birth", "NATIONALITY"),
    "C": ("Diagnosis", "Medication", "Examination Type"),
    "D1": ("Financial Status", "Address", "Year-end Bonus"),
    "D2": ("Bank Card Number",),
    "D3": ("Job Position Salary", "Comprehensive Allowance", "Year-end Bonus"),
    "E": ("Flight Number", "Flight Route", "Seat Number"),
    "F": ("License Plate Number", "Vehicle Type"),
}
_MASKED = ("B", "C", "D1", "D3", "E", "F")


def face_stems(views: int) -> list[str]:
    return ["A1", *(f"A1_face_aug_{view:02}" for view in range(1, views))]


def fingerprint_stems(views: int) -> list[str]:
    return ["A2", *(f"A2_fingerprint_aug_{view:02}" for view in range(1, min(views, 4)))]


def _fingerprint(rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (drawing.SIDE, drawing.SIDE), "white")
    draw = ImageDraw.Draw(image)
    x, y = rng.randint(16, 32), rng.randint(16, 32)
    stretch = rng.uniform(0.6, 1.5)
    for radius in range(2, 34, rng.randint(4, 6)):
        start = rng.randrange(360)
        box = (x - radius, y - radius * stretch, x + radius, y + radius * stretch)
        draw.arc(box, start, start + rng.randint(200, 340), fill=(40, 40, 70), width=2)
    return image


def augment_view(image: Image.Image, rng: random.Random) -> Image.Image:
    turned = image.rotate(rng.uniform(-4, 4), Image.Resampling.BILINEAR, fillcolor=image.getpixel((0, 0)))
    return ImageEnhance.Brightness(turned).enhance(rng.uniform(0.92, 1.08))


def draw_evidence(person: Profile, views: int, seed: object) -> dict[str, Image.Image]:
    """Draw a person's images, 48 pixels square, and return them by their file stems."""
    rng = rng_for("evidence", seed, person.number)
    face, other = (drawing.portrait(rng_for("face", seed, p.number)) for p in (person, person.related[0]))
    images = {"A1": drawing.enlarge(face, 3)}
    fingerprint = _fingerprint(rng)
    images |= {stem: augment_view(images["A1"], rng) for stem in face_stems(views)[1:]}
    images["A2"] = fingerprint
    images |= {stem: augment_view(fingerprint, rng) for stem in fingerprint_stems(views)[1:]}
    for stem, shown in _DOCUMENTS.items():
        lines = [person.attributes[name].upper()[: drawing.COLUMNS] for name in ("Name", *shown)]
        images[stem] = drawing.card(lines, face if stem == "B" else None, rng)
        if stem in _MASKED:
            masked = images[f"{stem}_mask"] = images[stem].copy()
            masked.paste((128, 128, 128), (0, 0, drawing.SIDE, drawing.CELL))
    images["H"] = Image.new("RGB", (drawing.SIDE, drawing.SIDE), (190, 220, 190))
    for left, portrait in ((0, face), (24, other)):
        images["H"].paste(portrait.resize((24, 32), Image.Resampling.NEAREST), (left, 16))
    return images
