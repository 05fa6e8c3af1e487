"""Decoding, enhancement, segmentation and views, on RGB uint8 arrays."""
