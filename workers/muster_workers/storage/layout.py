"""The keys under which jobs keep things. docs/formats.md describes them."""

from muster_workers.base.failures import BadInput

JOBS = "jobs"


def job_folder(job_id: str) -> str:
    return f"{JOBS}/{job_id}"


def job_of(key: str) -> str | None:
    parts = key.split("/")
    return parts[1] if len(parts) > 2 and parts[0] == JOBS else None


def artifact_key(job_id: str, attempt: int, name: str) -> str:
    """Return an artifact's key. Each attempt has its own folder, so a stale one cannot change a newer one's."""
    if not name.isprintable() or "\\" in name or any(step in ("", ".", "..") for step in name.split("/")):
        raise BadInput(f"{name!r:.200} cannot name an artifact; give a relative path without `..`")
    return f"{attempts_folder(job_id)}/{attempt}/{name}"


def attempts_folder(job_id: str) -> str:
    return f"{job_folder(job_id)}/attempts"


def drafts_folder(job_id: str, unit: int) -> str:
    """Return the folder of the pieces from which the unit's artifacts will be put together."""
    return f"{job_folder(job_id)}/drafts/{unit}"


def checkpoints_folder(job_id: str) -> str:
    """Return the folder of a job's checkpoints.

    It has a subfolder for each attempt, so that a stale attempt cannot replace what a newer one saved.
    """
    return f"{job_folder(job_id)}/checkpoints"


def saved_folder(job_id: str) -> str:
    """Return the folder of the files that a user's program has saved."""
    return f"{job_folder(job_id)}/saved"


def saved_key(job_id: str, attempt: int, version: str, file_name: str) -> str:
    """Return the key of one version of a file. The version has a folder to itself."""
    return f"{saved_folder(job_id)}/{attempt}/{version}/{file_name}"


def receipts_folder(job_id: str) -> str:
    return f"{job_folder(job_id)}/receipts"


def plan_key(job_id: str) -> str:
    return f"{job_folder(job_id)}/plan.json"


def pinned_inputs_key(job_id: str) -> str:
    return f"{job_folder(job_id)}/pinned_inputs.json"


def unit_input_key(job_id: str, sha256: str) -> str:
    return f"{job_folder(job_id)}/inputs/{sha256}.parquet"


def plan_data_key(job_id: str, sha256: str) -> str:
    """Return the key of an array that a plan refers to."""
    return f"{job_folder(job_id)}/inputs/{sha256}.bin"


def planning_folder(job_id: str) -> str:
    """Return the folder of the steps of planning, which is deleted once the plan is stored."""
    return f"{job_folder(job_id)}/planning"


def units_folder(job_id: str, plan_hash: str) -> str:
    return f"{job_folder(job_id)}/units/{plan_hash}"


def upload_folder(owner: str, sha256: str) -> str:
    """Return an upload's folder. It is under its owner, so that knowing a hash gives nobody else the file."""
    return f"uploads/{owner}/{sha256}"
