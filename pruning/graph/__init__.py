"""The exported graph: which units go together, and how to remove them."""
