"""What a model carries from the library that it came from, and what can be rebuilt from that."""
