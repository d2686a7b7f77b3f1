"""Tensors and graphs: read, analyse, rank, shrink, repair, fine-tune, score, time, write."""
