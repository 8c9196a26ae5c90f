"""What ONNX Runtime does beyond the specification, where a rewrite must allow for it."""
