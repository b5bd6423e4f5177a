"""How two evaluations differ, and what a gate makes of that."""

from typing import Literal

from muster.errors import MusterError
from muster.wire.base import Interval, Reply, suggestion
from muster.wire.metrics import unknown_direction, with_direction
from muster.wire.specs import Direction

Finding = Literal["better", "worse", "inconclusive"]


class Difference(Reply):
    a: float | None
    b: float | None
    difference: float | None
    """`b` less `a`."""
    interval: Interval | None
    interval_method: str | None = None
    p_value: float | None = None
    """Two-sided, of the hypothesis that there is no difference. It allows for no other comparison."""
    better: Direction | None = None

    def finding(self, better: Direction, margin: float = 0) -> Finding:
        """Return how `b` stands to `a` beyond the interval's doubt. A value that only `b` leaves undefined is worse."""
        if (gains := self.gains(better)) is None:
            return "worse" if self.b is None and self.a is not None else "inconclusive"
        return "better" if gains[0] > 0 else "worse" if gains[1] < -margin else "inconclusive"

    def gains(self, better: Direction) -> Interval | None:
        """Return the interval of how much better `b` is."""
        return self.interval if better == "higher" or not self.interval else (-self.interval[1], -self.interval[0])


class Verdict(Reply):
    """What a gate finds of one metric."""

    metric: str
    better: Direction
    margin: float
    finding: Finding
    passed: bool
    reason: str


class SliceComparison(Reply):
    samples: int
    small: bool
    metrics: dict[str, Difference]


class Flip(Reply):
    """A sample that only one of two evaluations gets right."""

    index: int
    sample: str
    right_in: Literal["a", "b"]
    label: str | None
    a: str
    b: str
    context: dict[str, str] = {}
    """Its prompt and its first kept columns, if it has any. A long one loses its middle."""


class Comparison(Reply):
    a: str
    b: str
    samples: int
    """Those that both scored."""
    metrics: dict[str, Difference]
    main_metric: str | None = None
    slices: dict[str, dict[str, SliceComparison]] = {}
    """By column and then by value, for the `slices` of either job."""
    right_only_in_a: int
    right_only_in_b: int
    flipped: list[Flip]
    """The first of them, in the data's order."""
    warnings: list[str] = []

    def verdict(self, metric: str, *, margin: float = 0, require_no_worse: bool = False) -> Verdict:
        """Fail `b` if it is worse than `a` by more than `margin`; with `require_no_worse`, also if it may be."""
        name, stated = with_direction(metric)
        if name not in self.metrics:
            raise MusterError(f"The comparison has no metric {name!r:.80}{suggestion(name, self.metrics)}")
        if not (better := stated or self.metrics[name].better):
            raise MusterError(f"Cannot judge the jobs, since {unknown_direction(name)}")
        if not 0 <= margin < float("inf"):
            raise MusterError("The margin must be a number from 0 up, in the metric's own units")
        finding, gains = self.metrics[name].finding(better, margin), self.metrics[name].gains(better)
        if gains is None and finding != "worse":  # or no result could ever fail
            raise MusterError(
                f"Cannot judge the jobs, since the difference in {name!r:.80} has no interval. It needs several "
                "samples and a value in A; a text file is one sample, unless `task_args.document` is `paragraph`"
            )
        is_no_worse = gains is not None and gains[0] >= -margin
        by = f" by more than {margin:g}" if margin else ""
        if finding != "inconclusive":
            reason = "B beats A" if finding == "better" else f"B loses to A{by}" if gains else "B's value is undefined"
        else:
            reason = f"B does not lose to A{by}" if is_no_worse else f"The data cannot rule out that B loses to A{by}"
        passed = is_no_worse if require_no_worse else finding != "worse"
        return Verdict(metric=name, better=better, margin=margin, finding=finding, passed=passed, reason=reason)
