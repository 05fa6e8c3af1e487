"""Accuracy and speed of segmentation, against expert masks and against the textbook method.

    python benchmarks/segmentation.py IMAGES MASKS [--lesions CSV] [--backbone FILE]

With --lesions (ISIC 2019's metadata), only the fifth of lesions that tuning never saw is scored.
With --backbone as well, the edge network learns from the other lesions and is scored too.
"""

import argparse
import csv
import hashlib
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from scipy import ndimage
from skimage.segmentation import active_contour
from threadpoolctl import threadpool_limits

from lesion_core.imaging.contour import rasterize, resample, to_fractions
from lesion_core.imaging.decode import decode, decode_mask
from lesion_core.imaging.enhance import enhance
from lesion_core.imaging.segment import segment
from lesion_core.recipes.imaging import EDGE_SIZE, Imaging, Segmentation

Pair = tuple[Path, Path]
EdgeModel = Callable[[np.ndarray], np.ndarray]

START_ONLY = Segmentation(steps=0)
TRAINING_MASKS = 7000


def load(pair: Pair) -> tuple[np.ndarray, np.ndarray]:
    """The working picture, and the expert's mask at its own size."""
    image, mask = (path.read_bytes() for path in pair)
    return decode(image, size=Imaging().size).pixels, decode_mask(mask)


def jaccard(found: np.ndarray, truth: np.ndarray) -> float:
    return int(np.count_nonzero(found & truth)) / max(1, int(np.count_nonzero(found | truth)))


def otsu(image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The largest region that is darker than Otsu's threshold, with its holes filled."""
    grey = cv2.blur(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (5, 5))
    dark = cv2.threshold(grey, 0, 1, cv2.THRESH_BINARY_INV | cv2.THRESH_OTSU)[1]
    regions, _ = cv2.findContours(dark, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not regions:
        return np.zeros(shape, bool)
    largest = max(regions, key=cv2.contourArea)[:, 0, ::-1]
    return rasterize(to_fractions(largest, grey.shape), shape)


def opencv_laplace(component: np.ndarray) -> np.ndarray:
    return cv2.Laplacian(component, -1, borderType=cv2.BORDER_REPLICATE)


def textbook(image: np.ndarray, laplace: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """CLAHE in Lab, 200 explicit GVF steps at full size, then scikit-image's snake.

    That snake takes a potential and not a field, so it climbs the field's magnitude.
    """
    lab = cv2.cvtColor(cv2.blur(image, (5, 5)), cv2.COLOR_RGB2Lab)
    lab[..., 0] = cv2.createCLAHE(2.0, (8, 8)).apply(lab[..., 0].copy())
    grey = cv2.cvtColor(cv2.cvtColor(lab, cv2.COLOR_Lab2RGB), cv2.COLOR_RGB2GRAY) / 255
    edges = np.hypot(*np.gradient(cv2.GaussianBlur(grey, (0, 0), 5)))
    gradient = np.gradient(edges / (edges.max() + 1e-12))
    weight = gradient[0] ** 2 + gradient[1] ** 2
    field = [component.copy() for component in gradient]
    for _ in range(200):
        for component, target in zip(field, gradient, strict=True):
            component += 0.2 * laplace(component) - weight * (component - target)
    angle = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    ellipse = (0.5 + 0.45 * np.column_stack([np.sin(angle), np.cos(angle)])) * grey.shape
    potential = np.hypot(*field)
    contour = active_contour(
        potential / (potential.max() + 1e-12),
        resample(ellipse, 200),
        alpha=0.015,
        beta=10,
        gamma=0.001,
        w_line=1,
        w_edge=0,
    )
    return to_fractions(contour, grey.shape)


def square(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, (EDGE_SIZE, EDGE_SIZE), interpolation=cv2.INTER_AREA)


def learn(pairs: list[Pair], backbone: Path) -> EdgeModel:
    import torch

    from lesion_core.imaging.edges import fit_edges

    torch.set_num_threads(1)
    small = [
        (square(image), square(mask * np.uint8(255)) > 127) for image, mask in map(load, pairs)
    ]
    images, masks = map(np.stack, zip(*small, strict=True))
    began = time.process_time()
    network = fit_edges(
        images, masks, backbone=backbone, epochs=Segmentation().edge_epochs, seed=0, device="cpu"
    )
    print(f"learned from {len(pairs)} masks in {time.process_time() - began:.0f} s")

    @torch.no_grad()
    def predict(image: np.ndarray) -> np.ndarray:
        batch = torch.from_numpy(square(image)).permute(2, 0, 1)[None] / 255
        return network(batch).reshape(EDGE_SIZE, EDGE_SIZE).numpy()

    return predict


def interval(values: np.ndarray) -> str:
    """The mean, with a normal 95% interval over images."""
    mean, reach = values.mean(), 1.96 * values.std() / np.sqrt(max(1, len(values) - 1))
    return f"{mean:.3f} ({mean - reach:.3f} to {mean + reach:.3f})"


def accuracy(pairs: list[Pair], model: EdgeModel | None) -> None:
    scores, flags, shares = defaultdict(list), defaultdict(list), []
    for image, truth in map(load, pairs):
        shares.append(truth.mean())
        scores["Otsu"].append(jaccard(otsu(image, truth.shape), truth))
        sources = {"": None, "learned ": model(image)} if model else {"": None}
        for prefix, probability in sources.items():
            for name, settings in (("start", START_ONLY), ("snake", Segmentation())):
                outline = segment(image, settings, probability=probability)
                scores[prefix + name].append(
                    jaccard(rasterize(outline.contour, truth.shape), truth)
                )
                flags[prefix + name].append(bool(outline.doubt))

    small = np.array(shares) < 0.05
    print(f"{len(pairs)} images; {small.sum()} lesions are small (under 5% of the picture)")
    print(f"{'':14}{'mean Jaccard (95%)':25}worst tenth  small  flagged")
    for name, listed in scores.items():
        values = np.array(listed)
        worst = np.sort(values)[: max(1, len(values) // 10)].mean()
        of_small = f"{values[small].mean():.3f}" if small.any() else "-"
        flagged = f"{np.mean(flags[name]):.1%}" if name in flags else "-"
        print(f"{name:14}{interval(values):25}{worst:<13.3f}{of_small:7}{flagged}")
    for prefix in ("", "learned ") if model else ("",):
        gain = np.subtract(scores[prefix + "snake"], scores[prefix + "start"])
        print(f"{prefix}snake minus start: {interval(gain)}")


def speed(pairs: list[Pair]) -> None:
    """Processor time on the same working pictures, the methods taking turns."""
    repeats = 20
    # The ratio depends on how the textbook is written, so both usual ways are timed.
    laplacians = {
        "textbook with SciPy's Laplacian": ndimage.laplace,
        "textbook with OpenCV's Laplacian": opencv_laplace,
    }
    seconds: dict[str, float] = defaultdict(float)
    scores = defaultdict(list)
    for image, truth in map(load, pairs):
        for name, stage in (("enhance", enhance), ("segment", segment)):
            began = time.process_time()
            for _ in range(repeats):
                stage(image)
            seconds[name] += (time.process_time() - began) / repeats
        for name, laplace in laplacians.items():
            began = time.process_time()
            contour = textbook(image, laplace)
            seconds[name] += time.process_time() - began
        for name, found in (("textbook", contour), ("Lesionflow", segment(image).contour)):
            scores[name].append(jaccard(rasterize(found, truth.shape), truth))
    print(f"{len(pairs)} images on one thread")
    own = seconds["enhance"] + seconds["segment"]
    for name, total in seconds.items():
        ratio = f", {total / own:.0f}x enhance + segment" if name in laplacians else ""
        print(f"{name}: {1000 * total / len(pairs):.2f} ms{ratio}")
    for name, values in scores.items():
        print(f"{name:14}Jaccard {interval(np.array(values))}")


def held_out(table: Path) -> set[str]:
    with table.open(newline="") as lines:
        return {
            row["image"]
            for row in csv.DictReader(lines)
            if row["lesion_id"]
            and int(hashlib.sha256(row["lesion_id"].encode()).hexdigest(), 16) % 5 == 0
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images", type=Path, help="folder of JPEG files")
    parser.add_argument("masks", type=Path, help="folder of <id>_segmentation.png")
    parser.add_argument("--lesions", type=Path, help="table with image and lesion_id columns")
    parser.add_argument("--backbone", type=Path, help="mobilenetv2_100.ra_in1k as safetensors")
    parser.add_argument(
        "--half", type=int, choices=(0, 1), help="every second image, from this one"
    )
    parser.add_argument("--timed", type=int, default=10, help="images to time; 0 for none")
    options = parser.parse_args()
    if options.backbone and not options.lesions:
        parser.error("--backbone needs --lesions, to keep the scored lesions out of training")

    images = sorted(options.images.glob("*.jpg"))
    pairs = [(image, options.masks / f"{image.stem}_segmentation.png") for image in images]
    pairs = [pair for pair in pairs if pair[1].exists()]
    if options.half is not None:
        pairs = pairs[options.half :: 2]
    unseen = held_out(options.lesions) if options.lesions else {image.stem for image in images}
    scored = [pair for pair in pairs if pair[0].stem in unseen]
    if not scored:
        parser.error(f"no image to score in {options.images} has a mask in {options.masks}")

    cv2.setNumThreads(1)
    with threadpool_limits(1):
        training = [pair for pair in pairs if pair[0].stem not in unseen][:TRAINING_MASKS]
        accuracy(scored, learn(training, options.backbone) if options.backbone else None)
        if options.timed:
            speed(scored[:: max(1, len(scored) // options.timed)][: options.timed])


if __name__ == "__main__":
    main()
