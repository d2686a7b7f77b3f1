"""A network's structure: which units go together, and how to remove them."""
