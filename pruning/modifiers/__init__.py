"""The kinds of change that a plan can make: one `Modifier` each, in a file of its own in this folder."""
