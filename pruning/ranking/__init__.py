"""Which units, or weights, to remove first."""
