"""Giving a pruned model back to transformers and sentence-transformers."""
