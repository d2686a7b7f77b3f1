"""A model as a graph of operators, and what an operator's rule can say about it."""
