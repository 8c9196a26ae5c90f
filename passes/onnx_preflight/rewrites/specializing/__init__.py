"""The passes that narrow what a model takes, gives or tells. Each runs only on request."""
