"""What a model does, and how well: metrics, their intervals, and the divergence that fine-tuning minimises."""

from pruning.tasks import agreement, classification, detection, language, regression, segmentation, sequences  # noqa: F401 (each registers its tasks)
from pruning.tasks.base import Evidence, SummedTask, Task
from pruning.tasks.registry import choose_task, task_named

__all__ = ["Evidence", "SummedTask", "Task", "choose_task", "task_named"]
