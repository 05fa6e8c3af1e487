"""Prefect tasks, the Dask fan-out and cluster set-up."""

import lesion_core  # noqa: F401  (turns the libraries' usage reports off)
