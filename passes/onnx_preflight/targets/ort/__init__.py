"""What ONNX Runtime does beyond the specification, where a rewrite must allow for it.

These modules only answer questions. None changes a model.
"""
