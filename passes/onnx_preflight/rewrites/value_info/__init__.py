"""The pass that writes a model's stored types and shapes."""
