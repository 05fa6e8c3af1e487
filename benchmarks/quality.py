"""How often pictures are flagged as too poor to judge, untouched and after each kind of damage.

    python benchmarks/quality.py FOLDER... [--half 1] [--labels CSV...] [--list]

LEAST_DETAIL was chosen on --half 0. With --labels (tables with an `image` column, and a `MEL`
or `label` column), only melanomas are blurred, shrunk or badly exposed. Blur is applied to the
working picture, so its width is in those pixels.
"""

import argparse
import csv
import io
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageFilter
from threadpoolctl import threadpool_limits

from lesion_core.imaging.decode import decode
from lesion_core.imaging.quality import LEAST_DETAIL, detail
from lesion_core.recipes.imaging import Imaging

SUFFIXES = {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp"}
random = np.random.default_rng(0)


def saved(pixels: np.ndarray, quality: int | None) -> np.ndarray:
    """The picture after a JPEG file of this quality, or after a lossless one."""
    if quality is None:
        return pixels
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality)
    return decode(file.getvalue()).pixels


def blurred(pixels: np.ndarray, sigma: float = 4) -> np.ndarray:
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


def blurred_by_pillow(pixels: np.ndarray, radius: float) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(radius)))


def noisy(pixels: np.ndarray, sigma: float) -> np.ndarray:
    noise = sigma * random.standard_normal((*pixels.shape[:2], 1), np.float32)
    return (blurred(pixels) + noise).round().clip(0, 255).astype(np.uint8)


def ringed(pixels: np.ndarray) -> np.ndarray:
    height, width = pixels.shape[:2]
    centre, radius = (width // 2, height // 2), min(height, width) // 2
    return blurred(pixels) * cv2.circle(np.zeros_like(pixels), centre, radius, (1, 1, 1), -1)


def captioned(pixels: np.ndarray) -> np.ndarray:
    corner = (20, len(pixels) - 30)
    return cv2.putText(blurred(pixels), "Left arm 2024-03-01 x10", corner, 0, 1, (255,) * 3, 2)


def shaken(pixels: np.ndarray, length: int) -> np.ndarray:
    line = np.zeros((length, length), np.float32)
    line[length // 2] = 1
    turn = cv2.getRotationMatrix2D((length // 2, length // 2), random.uniform(0, 180), 1)
    line = cv2.warpAffine(line, turn, line.shape)
    return cv2.filter2D(pixels, -1, line / line.sum())


def shrunk(pixels: np.ndarray, length: int, side: Callable = max) -> np.ndarray:
    image = Image.fromarray(pixels)
    return np.asarray(image.resize([round(n * length / side(image.size)) for n in image.size]))


def enlarged(pixels: np.ndarray, side: Callable) -> np.ndarray:
    return np.asarray(Image.fromarray(shrunk(pixels, 100, side)).resize(pixels.shape[1::-1]))


# A change, and the JPEG quality that the result is saved at.
HARMLESS = {
    "untouched": (lambda pixels: pixels, None),
    "224 px, longer side": (partial(shrunk, length=224), 75),
    "224 px, shorter side": (partial(shrunk, length=224, side=min), 75),
}
HARMFUL = {
    "OpenCV blur 4, JPEG 75": (blurred, 75),
    "OpenCV blur 4, JPEG 95": (blurred, 95),
    "OpenCV blur 4, lossless": (blurred, None),
    "OpenCV blur 7, JPEG 85": (partial(blurred, sigma=7), 85),
    "OpenCV blur 10, JPEG 75": (partial(blurred, sigma=10), 75),
    "Pillow blur 4, JPEG 75": (partial(blurred_by_pillow, radius=4), 75),
    "Pillow blur 10, lossless": (partial(blurred_by_pillow, radius=10), None),
    "blur 4, noise 2, JPEG 75": (partial(noisy, sigma=2), 75),
    "blur 4, noise 5, JPEG 90": (partial(noisy, sigma=5), 90),
    "blur 4, black ring": (ringed, 85),
    "blur 4, caption": (captioned, 85),
    "motion of 21 px": (partial(shaken, length=21), 85),
    "100 px, longer side": (partial(shrunk, length=100), 85),
    "100 px, shorter side": (partial(shrunk, length=100, side=min), 85),
    "100 px, longer side, enlarged": (partial(enlarged, side=max), 85),
    "100 px, shorter side, enlarged": (partial(enlarged, side=min), 85),
    "a twentieth of the light": (lambda pixels: pixels // 20, 85),
    "burnt out, gain 6": (lambda pixels: cv2.convertScaleAbs(pixels, alpha=6), 85),
}


def melanomas(tables: list[Path]) -> set[str]:
    found = set()
    for table in tables:
        with table.open(newline="") as lines:
            for row in csv.DictReader(lines):
                if row.get("label") == "MEL" or float(row.get("MEL", 0)):
                    found.add(row["image"])
    return found


def measure(paths: list[Path], to_harm: set[str] | None) -> dict[str, list[float]]:
    """The detail of each picture after each change, and the seconds that the untouched took."""
    found = defaultdict(list)
    for path in paths:
        pixels = decode(path.read_bytes(), size=Imaging().size).pixels
        began = time.process_time()
        detail(pixels)
        found["seconds"].append(time.process_time() - began)
        changes = HARMLESS | HARMFUL if to_harm is None or path.stem in to_harm else HARMLESS
        for name, (change, quality) in changes.items():
            found[name].append(detail(saved(change(pixels), quality)))
    return found


def cell(values: list[float]) -> str:
    if not values:
        return "-"
    flagged = np.less(values, LEAST_DETAIL)
    return f"{flagged.sum()}/{len(values)} = {flagged.mean():.1%} ({np.median(values):.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", type=Path, nargs="+", help="folders of images")
    parser.add_argument(
        "--half", type=int, choices=(0, 1), help="every second image, from this one"
    )
    parser.add_argument("--labels", type=Path, nargs="+", help="tables that name the melanomas")
    parser.add_argument("--list", action="store_true", help="name the untouched images flagged")
    options = parser.parse_args()
    to_harm = melanomas(options.labels) if options.labels else None

    cv2.setNumThreads(1)
    results = []
    for folder in options.folders:
        paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES)
        paths = paths if options.half is None else paths[options.half :: 2]
        if not paths:
            parser.error(f"{folder} holds no images")
        with threadpool_limits(1):
            results.append(measure(paths, to_harm))
        for path, value in zip(paths, results[-1]["untouched"], strict=True):
            if options.list and value < LEAST_DETAIL:
                print(f"{path}: {value:.0f}")

    print(f"Flagged, with detail under {LEAST_DETAIL:.0f} (median detail)\n")
    print("| |", " | ".join(map(str, options.folders)), "|")
    print("|---" * (1 + len(results)) + "|")
    for name in HARMLESS | HARMFUL:
        print(f"| {name} |", " | ".join(cell(found[name]) for found in results), "|")
    times = (f"{1000 * np.median(found['seconds']):.2f} ms" for found in results)
    print("| median time, one thread |", " | ".join(times), "|")


if __name__ == "__main__":
    main()
