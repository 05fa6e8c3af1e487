import os
import subprocess
import sys

import pytest
from helpers import lesion, snapshot

from lesion_core.encoders import loading
from lesion_core.encoders.spec import Encoder
from lesion_core.encoders.weights import resolve
from lesion_core.errors import LesionError

pytest.importorskip("openvino")


def on_avx2(script, *arguments):
    """What a script writes to stderr on a processor with neither VNNI nor bfloat16."""
    settings = {"ONEDNN_MAX_CPU_ISA": "AVX2", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True).stderr


@pytest.mark.parametrize(("precision", "lacks"), [("int8", "VNNI"), ("bfloat16", "bfloat16")])
def test_a_processor_that_would_compute_other_features_is_refused(
    precision, lacks, stand_in, tmp_path
):
    start = "import sys; from lesion_core.encoders.loading import *; "
    refusal = f"LesionError: This processor has no {lacks}"
    assert refusal in on_avx2(start + "require_processor(sys.argv[1])", precision)
    # A cache may be shared with a machine that could convert the network.
    encoder = Encoder(weights=resolve(str(stand_in)), size=(32, 32), precision=precision)
    run = "runtimes.on_openvino(Path(sys.argv[1]), Encoder.model_validate_json(sys.argv[2]), 1)"
    assert refusal in on_avx2(start + run, tmp_path, encoder.model_dump_json())


def test_int8_without_its_extra_is_refused(monkeypatch):
    loading.require_precision("int8")
    monkeypatch.setitem(sys.modules, "nncf", None)
    loading.require_precision("float32")
    with pytest.raises(LesionError, match="the `int8` extra"):
        loading.require_precision("int8")


def test_the_checks_at_the_start_import_no_torch():
    script = """
import sys
from lesion_core.encoders.loading import require_precision, require_processor
require_precision("int8"), require_processor("float32")
print(sorted({"torch", "nncf", "openvino"} & set(sys.modules)), file=sys.stderr)
"""
    assert on_avx2(script).strip() == "[]"


def test_a_precision_that_the_processor_lacks_is_refused_before_it_is_remembered(trained):
    before, old = snapshot(trained.workspace), os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    for command in (["run"], ["serve", "--every", "1h"]):
        done = lesion(*command, "-w", trained.workspace, "--precision", "int8", ok=False, env=old)
        assert "int8" in done.stderr and snapshot(trained.workspace) == before
