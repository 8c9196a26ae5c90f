"""Constant folding: the pass, its limit on growth, and its use of ONNX Runtime's kernels."""
