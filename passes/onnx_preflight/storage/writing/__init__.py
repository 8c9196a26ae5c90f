"""From a model to files, which replace the old ones whole or not at all."""
