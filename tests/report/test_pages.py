import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import jpeg, lesion, write_labels
from PIL import Image

from lesion_core.use.prediction import predict

CLASSES = ["=1+1", "<script>alert(1)</script>", "$x^$ & _y"]
PROBE = """<iframe src="{page}" style="width: {width}px; border: 0" onload="
const page = this.contentDocument, images = [...page.images];
document.body.textContent = ['probe', page.documentElement.scrollWidth <= {width},
  images.length, images.every(image => image.naturalWidth > 0), page.scripts.length].join(' ')
"></iframe>"""


@pytest.fixture
def reports(trained, run):
    write_labels(trained.labels, range(60), 2, lambda number: CLASSES[number % 3])
    (trained.images / "<img src=x onerror=alert(1)>.jpg").write_text("not a picture")
    (trained.images / "copy.jpg").write_bytes(jpeg(1))
    return Path(run(workspace=trained.workspace)["report"]).parent


def test_the_report_names_nobody_and_users_text_stays_text(reports, trained):
    public = [path for path in reports.rglob("*.*") if path.name != "private.html"]
    assert {path.suffix for path in public} == {
        ".html",
        ".json",
        ".svg",
        ".csv",
        ".pdf",
        ".tex",
        ".txt",
    }
    for path in public:
        text = re.sub(r"data:image/svg[^\"]*", "", path.read_text(errors="replace"))
        assert not re.search(r"img0\d\d|lesion\d|image/jpeg|copy\.jpg|pytest-", text), path
    private = (reports / "private.html").read_text()
    assert "copy.jpg" in private and "image/jpeg" in private and "&lt;img src=x" in private
    for page in (private, (reports / "report.html").read_text()):
        assert "<script" not in page and not re.search(r"(src|href)=\"(?!data:)", page)
    assert "'=1+1" in pd.read_csv(reports / "tables/classes.csv")["class"].tolist()


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_pages_show_whole_in_a_browser_at_a_phones_and_a_laptops_width(reports, trained, tmp_path):
    image = trained.images / "img061_0.jpg"
    lesion("predict", image, "-w", trained.workspace, "-o", reports / "p.csv", "--report")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    )
    flags += "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    for page, width, pictures in (
        ("report", 375, 5),
        ("report", 1280, 5),
        ("private", 375, 96),
        ("p", 375, 6),
    ):
        (probe := reports / "probe.html").write_text(PROBE.format(page=f"{page}.html", width=width))
        command = [
            "chromium",
            *flags.split(),
            f"--user-data-dir={tmp_path}/browser",
            probe.as_uri(),
        ]
        shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
        count = re.search(r"probe true (\d+) true 0", shown)
        assert count and int(count[1]) >= pictures, (page, width, shown)


def test_pictures_unlike_the_training_data_are_flagged_and_not_confident(trained, tmp_path):
    (odd := tmp_path / "odd").mkdir()
    Image.new("RGB", (128, 96)).save(odd / "blank.png")
    squares = np.random.default_rng(0).integers(0, 2, (12, 16, 3), np.uint8) * 255
    Image.fromarray(squares).resize((128, 96), Image.NEAREST).save(odd / "squares.png")
    (odd / "usual.jpg").write_bytes(jpeg(500))
    table = pd.DataFrame(predict(odd, trained.workspace).columns())
    assert table["unfamiliar"].tolist() == [True, True, False]
    assert table.iloc[:2, 2:5].to_numpy().max() < 0.5
