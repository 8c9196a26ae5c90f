"""The passes that only WebGPU needs."""
