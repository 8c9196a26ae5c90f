"""Choosing outputs, and computing only what they need."""
