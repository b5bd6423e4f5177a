import uuid

from muster_workers.base.messages import Assignment
from muster_workers.base.meter import Meter
from muster_workers.data.inputs import Inputs


def job_inputs(cleanup=None):
    """Return the inputs of a new job that has no store, and may read any file."""
    return Inputs(Assignment(uuid.uuid4().hex, 1, "evaluate", {}, "", "owner", None), None, Meter(), cleanup)
