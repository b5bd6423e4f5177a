"""What the specs of the tasks that build prompts from their data share."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from muster.wire.task_params import TaskParams


def check_prompt(params: "TaskParams") -> None:
    if (prompt := params.prompt) is None:
        return
    if prompt.shots and not prompt.shots_data:
        raise ValueError("`prompt.shots` needs `prompt.shots_data`, whose first rows are the shots")
    for field, role in (("template", "input"), ("target", "label")):
        if getattr(prompt, field) and getattr(params.columns, role):
            raise ValueError(f"`prompt.{field}` stands for `columns.{role}`; give only one of them")
