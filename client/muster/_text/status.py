"""How far a job has got, in words."""

from datetime import UTC, datetime, timedelta

from muster.wire.jobs import JobInfo
from muster.wire.notify import Notification


def status_of(job: JobInfo) -> str:
    if job.waiting_reason:
        return f"{job.state}: {job.waiting_reason}"
    return f"{job.state}, {attempt_text(job)}" if job.attempt > 1 else job.state


def attempt_text(job: JobInfo) -> str:
    times = {1: "once", 2: "twice"}.get(job.preemptions, f"{job.preemptions} times")
    return f"attempt {job.attempt}" + f", preempted {times}" * bool(job.preemptions)


def resources_text(job: JobInfo) -> str:
    return str(job.resources) + f", now {len(job.ranks)}" * bool(job.resources.min_workers and job.ranks)


def readers_text(job: JobInfo) -> str:
    return "everybody" if "*" in job.shared_with else ", ".join(job.shared_with)


def hours_text(seconds: float) -> str:
    hours = seconds / 3600
    return f"{hours:,.1f}" if hours >= 1 else "<0.001" if 0 < hours < 0.001 else f"{hours:.3f}" if hours else "0"


def seconds_run(job: JobInfo) -> float | None:
    """Return the time from its first start until its end or until now, or None if it has not started."""
    return ((job.finished_at or datetime.now(UTC)) - job.started_at).total_seconds() if job.started_at else None


def amount_done(job: JobInfo) -> str:
    progress = job.progress
    return f"{progress.done:,}/{progress.total:,} {progress.unit}" if progress.total else ""


def amount_and_speed(job: JobInfo) -> str:
    progress, parts = job.progress, [amount_done(job)]
    if progress.per_s is not None:
        parts.append(f"{progress.per_s:,.{0 if progress.per_s >= 10 else 1}f} {progress.unit}/s")
    if progress.bytes_per_s is not None:
        parts.append(f"{progress.bytes_per_s / 1e6:,.1f} MB/s")
    if progress.remaining_s is not None:
        parts.append(f"{timedelta(seconds=round(min(progress.remaining_s, 10**9)))} left")
    return ", ".join(parts)


def notification_text(notification: Notification) -> str:
    tries = f" after {notification.tries} tries" * (notification.tries > 1)
    return ". ".join(filter(None, [notification.state + tries, notification.error]))
