"""Exports a run to ONNX."""
