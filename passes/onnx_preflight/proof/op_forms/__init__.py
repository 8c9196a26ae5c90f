"""The normal forms of ops, by family."""
