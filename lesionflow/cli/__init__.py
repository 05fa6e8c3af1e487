"""The `lesion` command: parse, call, print."""
