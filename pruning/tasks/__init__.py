"""What a model does, and how well: metrics, their intervals, and the divergence that fine-tuning minimises."""

from pruning.tasks import (  # noqa: F401 (each registers its tasks)
    agreement,
    classification,
    ctc,
    detection,
    detection_agreement,
    embedding,
    image_to_image,
    language,
    multi_label,
    question_answering,
    ranking,
    regression,
    segmentation,
    sequences,
    token_classification,
)
from pruning.tasks.base import Evidence, SummedTask, Task
from pruning.tasks.registry import choose_task, task_named

__all__ = ["Evidence", "SummedTask", "Task", "choose_task", "task_named"]
