"""Lesionflow."""
