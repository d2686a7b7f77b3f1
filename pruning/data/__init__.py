"""Reading the data that people have into batches that a model accepts."""
