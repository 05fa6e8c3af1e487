"""How well groups are found without ids, and what that costs.

python benchmarks/grouping.py copies IMAGES TABLE [RECIPE]   300 lesions, each with 7 altered copies
python benchmarks/grouping.py overlays IMAGES TABLE          600 lesions under a ring, ruler or caption
python benchmarks/grouping.py visits IMAGES TABLE            300 lesions, each filled up to 7 photographs
python benchmarks/grouping.py hidden IMAGES TABLE [WORKSPACE]   all of IMAGES, with and without ids
python benchmarks/grouping.py rows IMAGES COUNT...           made-up sketches and features

TABLE has the columns image, label and lesion_id. The product is never shown the ids. The lesions
are taken from its end, since the thresholds were chosen on those at its start.
"""

import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import altered
import numpy as np
import pandas as pd
from harness import lesion, measure, pictures
from PIL import Image

from lesion_core.encoders.spec import FACTS, SKETCHES
from lesion_core.extraction.tables import write_results
from lesion_core.imaging.decode import decode
from lesion_core.imaging.sketch import KEYPOINTS, SKETCH, sketch
from lesion_core.pipeline.plan import begin
from lesion_core.pipeline.request import Request
from lesion_core.store.workspace import Workspace
from lesion_core.use.export import Features
from lesion_core.use.grouping import Pictures
from lesion_core.use.snapshot import Snapshot

random = np.random.default_rng(2027)


def lesions(folder: str, table: str, count: int, fewest: int = 1) -> list[list[Image.Image]]:
    names = [
        names
        for _, names in pd.read_csv(table).groupby("lesion_id", sort=False)["image"]
        if len(names) >= fewest
    ]
    return [
        [Image.open(f"{folder}/{name}.jpg").convert("RGB") for name in own]
        for own in names[-count:]
    ]


def describe(workspace: Path, truth: pd.Series) -> str:
    rows = Features(workspace).rows
    rows["lesion"] = rows["image"].map(truth)
    test, trained = rows[rows["split"] == "test"], rows["lesion"][rows["split"] == "train"]
    by_image = (1 - 0.3 ** (rows.groupby("lesion")["image"].transform("size") - 1)).mean()
    alone = (
        (rows.groupby("group")["lesion"].transform("nunique") == 1)
        .groupby(rows["lesion"])
        .all()
        .mean()
    )
    return (
        f"{test['lesion'].isin(trained).mean():.1%} of {len(test)} test images leak ({by_image:.1%} expected by image), "
        f"{alone:.1%} of lesions stay apart, largest group {rows['group'].value_counts().max()}"
    )


def run_on(top: Path, families: Iterable[Iterable[Image.Image]], recipe: str) -> None:
    """Under unrelated names, and with a random label for each lesion."""
    (images := top / "images").mkdir()
    rows = []
    for number, family in enumerate(families):
        label = random.choice(["benign", "malignant"])
        for picture in family:
            rows.append((name := f"x{random.bytes(8).hex()}", label, number))
            picture.save(images / f"{name}.jpg", quality=int(random.integers(70, 96)))
    table = pd.DataFrame(rows, columns=["image", "label", "truth"]).set_index("image")
    table[["label"]].to_csv(top / "labels.csv")
    result = lesion(
        "run", images, "--labels", top / "labels.csv", "-w", top / "w", "--recipe", recipe
    ).result
    print(describe(top / "w", table["truth"]), result["groups"], result["headline"], sep="\n")


def copies(top: Path, folder: str, table: str, recipe: str = "default") -> None:
    originals = (own[0] for own in lesions(folder, table, 300))
    run_on(
        top,
        ([one, *(change(one, random) for change in altered.COPIES)] for one in originals),
        recipe,
    )


def overlays(top: Path, folder: str, table: str) -> None:
    originals = enumerate(lesions(folder, table, 600))
    run_on(top, ([altered.OVERLAYS[number % 3](own[0])] for number, own in originals), "default")


def visits(top: Path, folder: str, table: str) -> None:
    """Lesions that have three or more real photographs get simulated ones, up to seven."""
    families = (
        [
            *own,
            *(altered.photographed_again(own[n % len(own)], random) for n in range(7 - len(own))),
        ]
        for own in lesions(folder, table, 300, fewest=3)
    )
    run_on(top, families, "default")


def hidden(top: Path, folder: str, table: str, extracted: str | None = None) -> None:
    """One split is noisy, so there are five. A WORKSPACE with the features saves extracting them."""
    rows = pd.read_csv(table, index_col="image")
    for columns in (["label"], ["label", "lesion_id"]):
        rows[columns].to_csv(labels := top / "labels.csv")
        if extracted:
            shutil.copytree(extracted, top / "w", dirs_exist_ok=True)
        for seed in range(5):
            run = lesion(
                "run", folder, "--labels", labels, "-w", top / "w", "--set", f"split.seed={seed}"
            )
            stages = {stage: round(s) for stage, s in run.result["seconds"]["stages"].items()}
            score = run.result["systems"][0]["balanced_accuracy"]
            print(
                columns,
                f"{score:.3f}",
                describe(top / "w", rows["lesion_id"]),
                run.result["groups"],
                stages,
                flush=True,
            )
        shutil.rmtree(top / "w/state/splits")


def rows(top: Path, folder: str, *counts: str) -> None:
    """Two images to a lesion. A made-up sketch is a mix of real keypoints, with noise."""
    real = np.stack(
        [
            sketch(decode(path.read_bytes(), size=450).pixels)
            for path in pictures(Path(folder))[:2000]
        ]
    )
    real, pool = real.view(SKETCH)[:, 0], random.standard_normal((4096, 14_208), np.float32)

    def noise(share: float, *shape: int) -> np.ndarray:
        return np.packbits(random.random((*shape, 256), np.float32) < share, axis=-1)

    for count in map(int, counts):
        (images := top / f"images{count}").mkdir()
        (images / "first.jpg").write_text("not read")
        workspace = Workspace(top / f"w{count}", create=True)
        key = begin(workspace, Request("extract", [images])).snapshot.specs.columns()[
            "dinov2-small"
        ]
        for added in (count, 100):
            for size in map(len, np.array_split(np.arange(added // 2), -(-added // 64))):
                made = real[random.integers(len(real), size=size)]
                made["codes"] = real["codes"][
                    random.integers(len(real), size=(size, KEYPOINTS)), np.arange(KEYPOINTS)
                ] ^ noise(0.1, size, KEYPOINTS)
                made = np.repeat(made, 2)
                made["codes"] ^= noise(0.04, 2 * size, KEYPOINTS)
                values = np.repeat(
                    pool[random.integers(len(pool), size=(6, size))].sum(0), 2, axis=0
                )
                values += pool[random.integers(len(pool), size=(3, 2 * size))].sum(0)
                keys = [(random.bytes(16).hex(), 0) for _ in made]
                facts = [
                    {"height": 450, "width": 600, "fingerprint": random.bytes(64), "detail": 450}
                    for _ in made
                ]
                write_results(workspace, FACTS, keys, facts)
                write_results(
                    workspace, SKETCHES, keys, list(made.view(np.uint8).reshape(len(made), -1))
                )
                write_results(workspace, key, keys, list(values))
            print(
                f"{added:,} new of {count:,}:",
                measure(sys.executable, __file__, "search", workspace.url, watch=False).result,
                end="",
                flush=True,
            )
        workspace.remove()


def search(_top: Path, location: str) -> None:
    start, found = time.perf_counter(), Pictures(Snapshot.read(Workspace(location)))
    for _ in found.search():
        found.stored.save()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{time.perf_counter() - start:.0f} s, {peak:.1f} GB, {len(found.stored.joins):,} joins")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        globals()[sys.argv[1]](Path(scratch), *sys.argv[2:])
