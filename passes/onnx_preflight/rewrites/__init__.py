"""The passes, one to a file. `base` and `editing` are what they share."""
