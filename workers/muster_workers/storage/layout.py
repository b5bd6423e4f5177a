"""The keys under which jobs keep things. docs/formats.md describes them."""

JOBS = "jobs"


def job_folder(job_id: str) -> str:
    return f"{JOBS}/{job_id}"


def job_of(key: str) -> str | None:
    parts = key.split("/")
    return parts[1] if len(parts) > 2 and parts[0] == JOBS else None


def artifact_key(job_id: str, attempt: int, name: str) -> str:
    """Each attempt has its own folder, so a stale one cannot change what a newer one published."""
    return f"{job_folder(job_id)}/attempts/{attempt}/{name}"


def plan_key(job_id: str) -> str:
    return f"{job_folder(job_id)}/plan.json"


def unit_input_key(job_id: str, sha256: str) -> str:
    return f"{job_folder(job_id)}/inputs/{sha256}.parquet"


def units_folder(job_id: str, plan_hash: str) -> str:
    return f"{job_folder(job_id)}/units/{plan_hash}"
