"""The workspace: Zarr, Parquet, keys and commits."""
