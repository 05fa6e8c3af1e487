"""The science and the store. Nothing here imports Prefect or Dask."""

import os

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
