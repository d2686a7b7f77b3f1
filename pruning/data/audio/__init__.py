"""Sound files, beside their labels or inside a table."""
