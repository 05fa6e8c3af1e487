"""Finding images, reading tables and grouping by lesion."""
