"""The science and the store."""
