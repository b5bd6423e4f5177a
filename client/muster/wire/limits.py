"""The limits on what users send. Each is far above real use, and docs/limits.md lists them."""

REQUEST_BYTES = 16 * 2**20
FILE_BODY_BYTES = 8 * 2**20
"""The most of a file that passes through the API at once, since Ray Serve holds several copies of a body."""
PIECE_BYTES = 4 * 2**20
"""In which larger files move. Uploads are stored in pieces of this size."""
NESTING = 32
PIPELINE_JOBS = 1000
READERS = 100
"""In a job's `shared_with`."""
INLINE_URLS = 100_000
SHARD_ROWS = 100_000
PLAIN_FILES = 200_000
"""Of a download in the `files` format, where each is an artifact."""
EXCLUDED_DATASETS = 100
URL_CHARACTERS = 8192
MODEL_ARGS_BYTES = 2**20
COMMAND_BYTES = 2**20
API_KEY_CHARACTERS = 8192
EXTRA_BODY_BYTES = 2**16
ENDPOINT_REPLY_BYTES = 2**26
TEMPLATE_CHARACTERS = 2**17
SHOTS = 1000
ANSWERS_TO_A_PROMPT = 1000
RETURNED_BYTES = 4 * 2**20
"""Of all that a `run` job's ranks return, shared equally between them."""
RETURNED_NESTING = 190
"""Of what a rank returns. Clients parse JSON up to 200 deep, and a reply has levels of its own."""
SAVED_FILES = 200_000
"""That a program may leave in its working folder on a node, where each becomes an artifact."""
LOGGED_NAME_CHARACTERS = 200
CODE_SNAPSHOT_BYTES = 16 * 2**20
CODE_SNAPSHOT_ENTRIES = 100_000
"""The most files and folders that are searched for a folder's Python files."""
GRACE_S = 3600
WORKERS = 4096
UPLOAD_BYTES = 50 * 2**30
FETCHED_INPUT_BYTES = UPLOAD_BYTES
"""Of a manifest, table, weights or code that come over HTTP."""
DOWNLOADED_FILE_BYTES = 5 * 2**40
"""S3's largest object."""
ARCHIVE_MEMBERS = 1_000_000
PATTERN_FILES = 100_000
SLICES = 1000
"""The distinct values of one column in `slices`."""
SWEEP_JOBS = 1000
SWEEP_BYTES = 64 * 2**20
"""Of the requests of all a sweep's jobs."""
COMPARED_SAMPLES = 2_000_000
SHOWN_CHARACTERS = 2**20
"""Of one column of a sample in a listing. A longer text loses its middle."""
SAMPLE_BYTES = 256 * 2**20
TEXT_INPUT_BYTES = 64 * 2**20
IMAGE_PIXELS = 2**27
IMAGE_ASPECT = 1000
"""Scaling a thin image's short side up to a model's size multiplies its pixels."""
LOG_BYTES = 16 * 2**20
"""Of an attempt, shared equally between its ranks. A longer log keeps its start and its end."""

_FREE_EXPANSION_BYTES = 256 * 2**20
_EXPANSION = 200

EXPANSION_LIMIT = f"expands past the limit of {_EXPANSION} times its size (and {_FREE_EXPANSION_BYTES >> 20} MiB)"


def expands_too_far(packed_bytes: int, unpacked_bytes: int) -> bool:
    return unpacked_bytes > max(_FREE_EXPANSION_BYTES, _EXPANSION * packed_bytes)
