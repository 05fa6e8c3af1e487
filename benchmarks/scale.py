"""Large collections, for timing only: the figures that these runs print mean nothing.

python benchmarks/scale.py files IMAGES [RECIPE]   25,331 files: IMAGES and altered copies
python benchmarks/scale.py rows COUNT...           made-up features of the default recipe's widths
python benchmarks/scale.py sizes IMAGE...          the imaging stages on each file
python benchmarks/scale.py memory IMAGE            three networks on enlargements of it
python benchmarks/scale.py fits WORKSPACE          each reducer and classifier, on its first set
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import simplejpeg
from harness import PAPER_VIEW, THREE, linked, pictures, report
from sklearn.utils.class_weight import compute_sample_weight
from threadpoolctl import threadpool_limits

from lesion_core.catalog.listing import list_files
from lesion_core.encoders.spec import FACTS, SKETCHES
from lesion_core.extraction.compute import ImageCache
from lesion_core.extraction.tables import write_results
from lesion_core.imaging.sketch import SKETCH
from lesion_core.learning.classifiers import fit_classifier
from lesion_core.learning.reducers import fit_reducer
from lesion_core.machine.limits import cores
from lesion_core.machine.processes import map_ahead
from lesion_core.pipeline.plan import begin, make_plan
from lesion_core.pipeline.request import Request
from lesion_core.recipes.diagnoses import ISIC_CLASSES
from lesion_core.recipes.schema import Classifiers, Reduce, System
from lesion_core.store.workspace import Workspace
from lesion_core.use.export import Features

MISSION = 25_331
SHARES = np.array([0.18, 0.51, 0.13, 0.035, 0.1, 0.01, 0.01, 0.025])
WIDTHS = {"convnext-tiny": 14_016, "dinov2-small": 14_208}


def write_labels(path: Path, names: list[str]) -> np.ndarray:
    """Random classes in ISIC 2019's proportions, two images to a lesion."""
    targets = np.repeat(np.random.default_rng(0).choice(8, len(names) // 2 + 1, p=SHARES), 2)
    rows = (f"{name},{ISIC_CLASSES[targets[at]]},L{at // 2}" for at, name in enumerate(names))
    path.write_text("\n".join(["image,label,lesion_id", *rows]))
    return targets


def files(top: Path, folder: str, recipe: str = "default") -> None:
    originals = pictures(Path(folder))
    images = linked(originals, top / "images")

    def alter(at: int) -> None:
        image = cv2.imread(str(originals[at % len(originals)]), cv2.IMREAD_COLOR_RGB)
        image = cv2.flip(image, at // len(originals) % 3 - 1)
        image = cv2.resize(image, (1024, 1024)) if at < MISSION // 2 else image
        (images / f"copy{at}.jpg").write_bytes(
            simplejpeg.encode_jpeg(image, 95, colorsubsampling="420")
        )

    list(map_ahead(alter, range(MISSION - len(originals)), cores(), 8))
    write_labels(top / "labels.csv", [file.stem for file in pictures(images)])
    report(
        f"{MISSION:,} files",
        "run",
        images,
        "--labels",
        top / "labels.csv",
        "-w",
        top / "w",
        "--recipe",
        recipe,
    )
    report("nothing new", "run", "-w", top / "w")
    print({page.name: page.stat().st_size for page in top.glob("w/reports/*/*.html")})


def rows(top: Path, *counts: str) -> None:
    random = np.random.default_rng(0)
    for count in map(int, counts):
        (images := top / f"images{count}").mkdir()
        names = [f"row{at}" for at in range(count)]
        for name in names:
            (images / f"{name}.jpg").write_text(name)
        targets = write_labels(labels := top / "labels.csv", names)
        workspace = Workspace(top / f"w{count}", create=True)
        snapshot = begin(workspace, Request("extract", [images])).snapshot
        circle = 0.5 + 0.3 * np.column_stack([f(np.linspace(0, 6.2, 64)) for f in (np.sin, np.cos)])
        pool = random.standard_normal((4096, max(WIDTHS.values())), np.float32)
        for start in range(0, count, 64):
            part = snapshot.files[start : start + 64]
            keys = [(file.content, 0) for file in part]
            facts = [
                {"height": 450, "width": 600, "fingerprint": random.bytes(64), "detail": 450}
                for _ in part
            ]
            write_results(workspace, FACTS, keys, facts)
            write_results(
                workspace, SKETCHES, keys, [np.zeros(SKETCH.itemsize, np.uint8)] * len(part)
            )
            write_results(
                workspace,
                snapshot.specs.extraction().outlines[0].key,
                keys,
                [(circle, "")] * len(part),
            )
            classes = targets[[int(file.path[3:-4]) for file in part]]
            for name, key in snapshot.specs.columns().items():
                picks = random.integers(8, len(pool), (2, len(part)))
                values = pool[picks[0]] + pool[picks[1]] + 0.1 * pool[classes]
                write_results(workspace, key, keys, list(values[:, : WIDTHS[name]]))
        report(f"{count:,} rows, plan", "extract", "-w", workspace.url)
        report(
            f"{count:,} rows, group, split and train",
            "run",
            "--labels",
            labels,
            "-w",
            workspace.url,
        )
        workspace.remove()


def sizes(top: Path, *paths: str) -> None:
    cv2.setNumThreads(1)
    snapshot = make_plan(Workspace(top / "w", create=True), Request("extract", paths)).snapshot
    (outline,) = snapshot.specs.extraction().outlines
    for file in list_files(paths).files:
        times = []
        for _ in range(5):
            start, cache = time.perf_counter(), ImageCache(file)
            facts = cache.facts()
            cache.enhanced(snapshot.recipe.imaging)
            cache.outline(outline)
            times.append(time.perf_counter() - start)
        print(
            f"{facts['width']}x{facts['height']}, {len(cache.data) >> 10} KB: {1000 * min(times):.1f} ms"
        )


def memory(top: Path, path: str) -> None:
    """Up to the largest pictures that are accepted."""
    kinds = [(4000, 3000, "jpg", 128), (11_500, 8600, "png", 4), (6900, 5200, "webp", 4)]
    for width, height, suffix, count in kinds:
        (images := top / suffix).mkdir()
        large = cv2.resize(cv2.imread(path), (width, height))
        data = cv2.imencode(f".{suffix}", large)[1]
        for at in range(count):  # bytes after the end make each a new image
            (images / f"{at}.{suffix}").write_bytes(data.tobytes() + bytes(at))
        name, workspace = f"{count} of {width}x{height} {suffix}", top / f"w-{suffix}"
        report(name, "extract", images, "-w", workspace, *PAPER_VIEW, *THREE)


def fits(top: Path, workspace: str) -> None:
    """On one core, as each worker has."""
    features = Features(workspace)
    targets = np.unique(features.rows["label"], return_inverse=True)[1]
    train = (features.rows["split"] == "train").to_numpy()
    values = features.numpy(features.names[0])
    print(f"{train.sum():,} rows of {values.shape[1]:,} features")
    with threadpool_limits(1):
        for method in ("tsne", "tsne-select", "pca"):
            start = time.perf_counter()
            reducer = fit_reducer(values[train], Reduce(method=method, size=512, whiten=0.4))
            print(f"{method}: {time.perf_counter() - start:.1f} s")
        values = reducer.transform(values)
        weights = compute_sample_weight("balanced", targets[train]).astype(np.float32)
        fit, held = (values[train], targets[train], weights), (values[~train], targets[~train])
        for name in Classifiers.model_fields:
            start = time.perf_counter()
            fit_classifier(System(classifier=name), Classifiers(), fit, held, targets.max() + 1)
            print(f"{name}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        parts: dict[str, Any] = {own.__name__: own for own in (files, rows, sizes, memory, fits)}
        parts[sys.argv[1]](Path(scratch), *sys.argv[2:])
