"""Planning a run; making, promoting and erasing models; upkeep."""
