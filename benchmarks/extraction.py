"""`lesion extract` against its peers, in turn, on the same images and cores.

python benchmarks/extraction.py IMAGES [--count 1000] [--peers plain,compiled,ray]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from harness import PAPER_VIEW, THREE, lesion, linked, measure, pictures

FEW = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--peers", default="plain,compiled,ray")
    arguments = parser.parse_args()
    files = pictures(arguments.images)[: arguments.count]
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch)
        images, few = linked(files, top / "images"), linked(files[:FEW], top / "few")
        options = [*PAPER_VIEW, *THREE]
        lesion("extract", few, "-w", top / "converting", *options)  # once for each machine
        start_up = lesion("extract", few, "-w", top / "start", *options).seconds
        ours = lesion("extract", images, "-w", top / "all", *options)
        assert ours.result["computed"] == len(files)
        steady = (ours.seconds - start_up) * len(files) / (len(files) - FEW)
        print(f"{len(files):,} images; DenseNet121, MobileNetV2 and VGG16 in float32")
        print(
            "| | Whole process | Ratio | Without start-up | Ratio | Largest process | All processes |"
        )
        print("|---|---|---|---|---|---|---|")
        rows = [("lesionflow", ours, steady)]
        for peer in filter(None, arguments.peers.split(",")):
            theirs = measure(sys.executable, Path(__file__).with_name("peers.py"), peer, images)
            rows.append((peer, theirs, theirs.result["seconds"]))
        for name, own, seconds in rows:
            print(
                f"| {name} | {own.seconds:.1f} s | {own.seconds / ours.seconds:.2f} | {seconds:.1f} s "
                f"| {seconds / steady:.2f} | {own.largest:.2f} GB | {own.total:.2f} GB |"
            )


if __name__ == "__main__":
    main()
