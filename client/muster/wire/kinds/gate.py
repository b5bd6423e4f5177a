"""`gate`: fail if one evaluation is worse than another, so that the rest of a pipeline does not run."""

from typing import Annotated

from pydantic import Field

from muster.wire.base import Line, Params, Result
from muster.wire.comparisons import Comparison, Verdict
from muster.wire.specs import KindSpec

JobUri = Annotated[Line, Field(pattern=r"^job://[^/]+$")]


class GateParams(Params):
    baseline: JobUri
    """An evaluation as `job://ID`, or a sweep, which stands for its best job."""
    candidate: JobUri
    metric: Line | None = None
    """It may have `:higher` or `:lower` after it. By default, the baseline's main metric."""
    margin: float = Field(0, ge=0)
    """How much worse the candidate may be, in the metric's own units."""
    require_no_worse: bool = False
    """Also fail where the data cannot rule out that it is worse."""

    def uris(self) -> dict[str, str]:
        return {"baseline": self.baseline, "candidate": self.candidate}


class GateResult(Result):
    verdict: Verdict
    comparison: Comparison
    """Its `a` is the baseline, and its `b` the candidate."""


SPEC = KindSpec(
    name="gate",
    params=GateParams,
    result=GateResult,
    implementation="muster_service.controllers.gate:Gate",
    runs_on="controller",
    examples={
        "gate a sweep's best job against a baseline": {
            "baseline": "job://BASELINE",
            "candidate": "job://SWEEP",
            "metric": "accuracy",
            "margin": 0.01,
            "require_no_worse": True,
        }
    },
)
