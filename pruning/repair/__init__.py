"""Making up for a cut without a gradient step."""
