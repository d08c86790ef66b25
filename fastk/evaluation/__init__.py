"""Metrics, confidence intervals and result records. Nothing here imports torch."""
