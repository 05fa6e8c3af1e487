"""Kill the driver or a worker with SIGKILL at random moments, and check that nothing is lost.

python benchmarks/kills.py IMAGES LABELS [KILLS]

After each kill every committed file must still be there and intact. Whenever a workspace gets
finished, its features and figures must equal those of an undisturbed run, with a row to an image.
"""

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from harness import LESION, lesion, linked, pictures

from lesion_core.pipeline.upkeep.status import status
from lesion_core.pipeline.upkeep.verify import verify
from lesion_core.use.export import Features


def committed(workspace: Path) -> set[Path]:
    return set(workspace.glob("results/*/rows/*.parquet"))


def kill_worker(driver: psutil.Popen) -> bool:
    with suppress(psutil.Error):
        if workers := [p for p in driver.children(True) if "spawn_main" in " ".join(p.cmdline())]:
            random.choice(workers).kill()
            return True
    return False


def main(folder: str, labels: str, wanted: str = "50") -> None:
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch)
        images = linked(pictures(Path(folder))[:500], top / "images")
        arguments = ["run", images, "--labels", labels, "--recipe=demo", "-w"]
        clean = lesion(*arguments, top / "clean")
        expected, kills, finished, doubled = Features(top / "clean"), Counter[str](), 0, 0
        while True:
            workspace = top / f"workspace{finished}"
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            driver, before = psutil.Popen([LESION, *arguments, workspace], **quiet), set()
            while kills.total() < int(wanted):
                time.sleep(random.uniform(0, 0.8 * clean.seconds))
                before |= committed(workspace)
                if driver.poll() is not None:
                    break
                if random.random() < 0.5 and kill_worker(driver):
                    kills["worker"] += 1
                else:
                    driver.kill()
                    kills["driver"] += 1
                    break
            code = driver.wait()
            assert code in (0, -9), code
            assert before <= committed(workspace)
            assert not (workspace / "workspace.json").exists() or verify(workspace)["ok"]
            if code == 0:
                again, features = lesion(*arguments, workspace).result, Features(workspace)
                assert (again["computed"], again["failed"]) == (0, [])
                assert again["systems"][0]["name"] == clean.result["systems"][0]["name"]
                assert features.rows.equals(expected.rows)
                np.testing.assert_allclose(features.numpy(), expected.numpy(), atol=1e-4)
                stored = status(workspace)["features"].values()
                doubled += sum(rows - len(expected.rows) for rows in stored)
                finished += 1
                print(
                    f"Survived {dict(kills)}; {finished} workspaces equal the clean one", flush=True
                )
                if kills.total() >= int(wanted):
                    print(f"{doubled} rows were stored twice, and read once.")
                    return


if __name__ == "__main__":
    main(*sys.argv[1:])
