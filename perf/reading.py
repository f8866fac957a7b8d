"""Times `sweeper data check` on generated data of DocXPand-25k's size: python -m perf.reading"""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from PIL import Image

SIDES = 25_000
FIELDS = ("family_name", "given_name", "document_number", "birth_date", "birth_place", "expires")


def _entry(number: int, rng: random.Random) -> dict[str, Any]:
    def position() -> dict[str, Any]:
        return {f"p{corner}": {"x": rng.random(), "y": rng.random(), "label": None} for corner in range(1, 5)}

    side = "back" if number % 5 == 4 else "front"
    uuid = f"{number - (side == 'back'):032x}"
    names = [*FIELDS, *(f"other_{index}" for index in range(15))]
    fields = {
        name: {"type": "text", "value": [f"Łódź {rng.getrandbits(32)}"], "position": position()}
        for name in names
    }
    annotation = {"template": f"PP_TD3_A-{side}", "position": position(), "fields": {side: fields}}
    return {
        "_id": f"{uuid}-{side}",
        "filename": f"PP_TD3_A/{uuid}-PP_TD3_A-{side}.jpg",
        "annotations": [annotation],
    }


def _write(root: Path) -> Path:
    rng, labels = random.Random(0), root / "labels/DocXPand-25k.json"
    for folder in ("labels", "documents/PP_TD3_A"):
        (root / folder).mkdir(parents=True)
    Image.new("RGB", (64, 48)).save(root / "one.jpg")
    image = (root / "one.jpg").read_bytes()
    with labels.open("w", encoding="utf-8") as file:
        file.write('{"__class__": "DocFakerDataset", "info": {}, "documents": [')
        for number in range(SIDES):
            entry = _entry(number, rng)
            (root / "documents" / entry["filename"]).write_bytes(image)
            file.write("," * (number > 0) + json.dumps(entry, ensure_ascii=False, separators=(",  ", ":   ")))
        file.write("]}")
    return labels


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        size = _write(Path(folder)).stat().st_size
        start = time.monotonic()
        subprocess.run([sys.executable, "-m", "sweeper", "data", "check", folder], check=True)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        print(
            f"{size / 1e6:.0f} MB of labels: {time.monotonic() - start:.0f} s, peak memory {peak / 2**20:.2f} GB"
        )


if __name__ == "__main__":
    main()
