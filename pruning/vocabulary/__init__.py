"""Trimming a tokenizer, and feeding a model that has the trimmed one from data that has the dense one's ids."""
