"""Metrics with their confidence intervals."""
