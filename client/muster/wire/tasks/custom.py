"""The spec of `custom`."""

from muster.wire.specs import Capability, TaskSpec
from muster.wire.uris import SAMPLE_SUFFIXES

SPEC = TaskSpec(
    name="custom",
    summary="Calls your own function on each batch, and averages what it returns.",
    capability=Capability.TORCH_MODULE,
    roles={},
    metrics={},
    implementation="muster_workers.tasks.custom.task:Custom",
    metrics_implementation="muster_workers.tasks.custom.metrics:CustomMetrics",
    args=None,
    params={"entrypoint", "metrics_entrypoint"},
    required_params={"entrypoint"},
    file_suffixes=SAMPLE_SUFFIXES,
    runs_user_code=True,
    examples={
        "evaluate with a function of your own": {
            "model": "hf:distilbert/distilgpt2",
            "data": "s3://datasets/prompts.jsonl",
            "code": "s3://code/my_task.py",
            "entrypoint": "my_task:score",
            "directions": {"toxicity": "lower"},
        }
    },
)
