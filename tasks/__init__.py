"""Prefect tasks, the Dask fan-out and cluster set-up."""
