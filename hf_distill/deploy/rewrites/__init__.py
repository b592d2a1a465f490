"""Rewrites of an ONNX graph. Each changes a model in place, in standard operators, and says whether it did."""
