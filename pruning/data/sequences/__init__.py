"""Data for an encoder-decoder: a source, and the tokens that its decoder is given."""
