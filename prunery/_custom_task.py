"""How a job names a task whose metric is in the caller's own process. Importing this does not import torch."""

TASK_PREFIX = "python:"
