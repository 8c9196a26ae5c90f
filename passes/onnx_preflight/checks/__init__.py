"""Read-only reports on what will break."""
