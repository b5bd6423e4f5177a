"""What each task does with a sample, and with the scores of all of them."""

from typing import Any

from muster.wire.evaluate import Task as TaskName
from muster_workers.kinds.evaluate.tasks.base import Task
from muster_workers.kinds.evaluate.tasks.classification import Classification
from muster_workers.kinds.evaluate.tasks.custom import Custom
from muster_workers.kinds.evaluate.tasks.language_modeling import LanguageModeling
from muster_workers.kinds.evaluate.tasks.multiple_choice import MultipleChoice

TASKS: dict[TaskName, type[Task[Any]]] = {
    "image-classification": Classification,
    "text-classification": Classification,
    "language-modeling": LanguageModeling,
    "multiple-choice": MultipleChoice,
    "custom": Custom,
}
