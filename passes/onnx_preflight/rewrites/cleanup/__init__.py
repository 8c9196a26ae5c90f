"""The passes that take out what a model does not need, and change no bit of its results."""
