"""From a cost to a plan, for trials and for the plans that preparing times. It imports no torch."""
