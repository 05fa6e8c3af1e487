"""The science and the store. Nothing here imports Prefect or Dask."""

import os
import sys
from contextlib import suppress

if sys.platform == "win32":
    # The command has not begun yet, so could not turn an exception into a plain message.
    raise (SystemExit if "lesionflow.cli" in sys.modules else ImportError)(
        "Lesionflow does not run on Windows itself. Install and run it in WSL 2, the Windows "
        "Subsystem for Linux: `wsl --install` sets that up."
    )

from lesion_core.errors import LesionError
from lesion_core.machine.folders import move_unwritable_folders

__version__ = "0.2.0"

# The libraries read these on import, and every child process inherits them.
USAGE_REPORTS_OFF = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NNCF_CI": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}
os.environ.update(USAGE_REPORTS_OFF)
with suppress(LesionError, OSError):  # a command that needs the cache says what is wrong with it
    move_unwritable_folders()
