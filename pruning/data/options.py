"""What a user may say about their data. Importing this does not import torch."""

from pruning.options import Options


class DataOptions(Options):
    """How files become model inputs and what the metric covers."""

    task: str | None = None
    """What the model does. The default is inferred from the model and the labels."""
