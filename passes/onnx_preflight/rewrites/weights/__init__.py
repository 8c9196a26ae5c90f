"""The passes for 16-bit weights behind Casts."""
