"""A small collection of synthetic lesions, for trying Lesionflow without any data."""

from pathlib import Path

import simplejpeg

from lesion_core.catalog.csv_out import csv_bytes
from lesion_core.imaging.synthetic import KINDS, draw
from lesion_core.store.folder import Folder


def write_synthetic_lesions(folder: Path, lesions: int = 240) -> tuple[Path, Path]:
    """The folder of images and their table. Every third lesion is photographed twice."""
    images, table = folder / "synthetic-images", folder / "synthetic-labels.csv"
    images.mkdir(parents=True, exist_ok=True)
    rows = []
    for lesion in range(lesions):
        kind = lesion % len(KINDS)
        for view in range(2 if lesion % 3 == 0 else 1):
            name = f"synthetic_{lesion:04d}_{view}"
            if not (path := images / f"{name}.jpg").exists():
                path.write_bytes(simplejpeg.encode_jpeg(draw(kind, lesion, view=view)[0], 90))
            rows.append((name, KINDS[kind], f"synthetic_lesion_{lesion:04d}"))
    columns = zip(("image", "label", "lesion_id"), zip(*rows, strict=True), strict=True)
    if not table.exists():  # like the images, it may have been edited to see what happens
        Folder(folder).write(table.name, csv_bytes(dict(columns)))
    return images, table
