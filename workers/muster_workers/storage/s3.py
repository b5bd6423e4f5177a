"""Storage in an S3 bucket."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import quote

from boto3.s3.transfer import TransferConfig
from botocore import exceptions as aws
from botocore.config import Config
from botocore.credentials import RefreshableCredentials
from botocore.parsers import ResponseParserError
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception,
    stop_after_attempt,
    stop_after_delay,
    wait_random_exponential,
)
from urllib3.exceptions import HTTPError as WireError

from muster_workers.base import outages
from muster_workers.base.failures import StorageFailed
from muster_workers.storage.base import CHUNK_BYTES, PRESIGNED_FOR_S, Listed, Missing, Sink, Storage, UnfinishedUpload
from muster_workers.storage.credentials import new_session

if TYPE_CHECKING:
    from botocore.response import StreamingBody
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import CompletedPartTypeDef, CopySourceTypeDef, ListObjectsV2OutputTypeDef

T = TypeVar("T")

_FIRST_PART_BYTES = 8 * 2**20
_TRANSIENT_CODES = {"RequestTimeout", "SlowDown", "Throttling"}
_EXPIRED_CODES = {"ExpiredToken", "TokenRefreshRequired"}
_ADVICE = {
    "ExpiredToken": "; give Muster credentials that are renewed: a role, a process or a file",
    "NoSuchBucket": "; check the bucket's name, or create it",
    "InvalidAccessKeyId": "; check AWS_ACCESS_KEY_ID",
    "SignatureDoesNotMatch": "; check AWS_SECRET_ACCESS_KEY",
    "AuthorizationHeaderMalformed": "; check AWS_DEFAULT_REGION",
    **dict.fromkeys(("403", "AccessDenied"), "; check the policy. Without s3:ListBucket, an absent key reads so too"),
}
_ERRORS = (aws.BotoCoreError, aws.ClientError, ResponseParserError, WireError)
_CONNECTION_ERRORS = (aws.ConnectionError, aws.HTTPClientError, aws.IncompleteReadError, WireError)
_CONFIG = Config(
    signature_version="s3v4",
    retries={"total_max_attempts": 1},  # tenacity retries instead, and covers the reading of bodies too
    connect_timeout=10,
    max_pool_connections=32,
    # boto3's default, checksum trailers, is refused or stored as data by many other servers.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_PROBING = Config(connect_timeout=3, read_timeout=3)
_COPYING = TransferConfig(multipart_threshold=2**27, multipart_chunksize=2**26)


class S3Storage(Storage):
    def __init__(
        self, bucket: str, prefix: str = "", *, public_url: str | None = None, retry_s: float | None = None
    ) -> None:
        self.bucket = bucket
        self._prefix = prefix.strip("/") + "/" if prefix.strip("/") else ""
        self._public_url = public_url
        self._retry_s = retry_s
        try:
            self._session = new_session()
            self.client = self._session.client("s3", config=_CONFIG)
        except (ValueError, aws.BotoCoreError) as error:
            raise StorageFailed(f"Cannot set up S3 from the AWS_* variables: {error}") from error

    @contextmanager
    def _sink(self, key: str) -> Iterator[Sink]:
        writer = _Writer(self, key, self._prefix + key)
        try:
            yield writer.write
            writer.finish()
        except BaseException:
            writer.abort()
            raise

    def stream(self, key: str, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        if start == stop:
            return
        with closing(_Reader(self, self._prefix + key, start, stop)) as reader:
            while chunk := self.retried("read", key, reader.read):
                yield chunk

    def copy(self, source: str, target: str) -> None:
        origin: CopySourceTypeDef = {"Bucket": self.bucket, "Key": self._prefix + source}
        copy = partial(self._copier.copy, origin, self.bucket, self._prefix + target, Config=_COPYING)
        self.retried("copy", source, copy)

    def children(self, folder: str) -> list[str]:
        prefix, names = self._prefix + (folder and f"{folder}/"), []
        for page in self._pages(folder, delimiter="/"):
            names += [entry["Key"] for entry in page.get("Contents", [])]
            names += [entry["Prefix"] for entry in page.get("CommonPrefixes", [])]
        return sorted(name.removeprefix(prefix).rstrip("/") for name in names)

    def describe(self, key: str) -> Listed:
        head = self.retried("find", key, lambda: self.client.head_object(Bucket=self.bucket, Key=self._prefix + key))
        return Listed(key, head["ContentLength"], head["ETag"])

    def walk(self, folder: str) -> Iterator[Listed]:
        return (
            Listed(entry["Key"].removeprefix(self._prefix), entry.get("Size", 0), entry.get("ETag", ""))
            for page in self._pages(folder, delimiter="")
            for entry in page.get("Contents", [])
        )

    def delete(self, key: str) -> None:
        self.retried("delete", key, partial(self.client.delete_object, Bucket=self.bucket, Key=self._prefix + key))

    def delete_folder(self, folder: str) -> None:
        if not folder:
            raise StorageFailed("'' is not a valid key")
        # Objects are deleted one by one, since a batch delete needs a checksum header on which servers disagree.
        for key, *_ in list(self.walk(folder)):
            self.delete(key)

    def uri(self, key: str) -> str:
        return f"s3://{self.bucket}/{self._prefix}{key}"

    def outage(self) -> str | None:
        try:
            _called(lambda: self._prober.get_object(Bucket=self.bucket, Key=f"{self._prefix}probe")["Body"].close())
        except _ERRORS as error:
            return _outline(error) if self._may_pass(error) else None
        return None

    def presigned_url(self, key: str, filename: str) -> str:
        request = {
            "Bucket": self.bucket,
            "Key": self._prefix + key,
            "ResponseContentDisposition": f"attachment; filename*=UTF-8''{quote(filename, safe='')}",
        }
        sign = partial(self._signer.generate_presigned_url, "get_object", request, PRESIGNED_FOR_S)
        return self.retried("sign a link to", key, sign)

    def presigned_put(self, key: str, size: int) -> str:
        request = {"Bucket": self.bucket, "Key": self._prefix + key, "ContentLength": size}
        sign = partial(self._signer.generate_presigned_url, "put_object", request, PRESIGNED_FOR_S)
        return self.retried("sign a link to", key, sign)

    def unfinished_uploads(self) -> list[UnfinishedUpload]:
        def abort(key: str, upload_id: str) -> None:
            call = partial(self.client.abort_multipart_upload, Bucket=self.bucket, Key=key, UploadId=upload_id)
            with suppress(Missing):
                self.retried("abort an upload to", key.removeprefix(self._prefix), call)

        # This lists the whole bucket, since MinIO takes a prefix here only if it is a full key.
        pages = self.client.get_paginator("list_multipart_uploads").paginate(Bucket=self.bucket)
        return [
            UnfinishedUpload(key.removeprefix(self._prefix), partial(abort, key, upload["UploadId"]))
            for page in self.retried("list uploads in", "", lambda: list(pages))
            for upload in page.get("Uploads", [])
            if (key := upload["Key"]).startswith(self._prefix)
        ]

    def retried(self, verb: str, key: str, call: Callable[[], T]) -> T:
        """Return the result of `call`, retrying transient errors. `verb` and `key` go into a failure's message."""
        bare_400s = 0

        def may_pass(error: BaseException) -> bool:
            nonlocal bare_400s
            if _code_of(error) != "400":
                return self._may_pass(error)
            # The reply to a HEAD has no code, so another request must tell whether the credentials have expired.
            bare_400s += self.outage() is None
            return bare_400s < 2

        retry_s = outages.limit_s() if self._retry_s is None else self._retry_s
        retrying = Retrying(
            retry=retry_if_exception(may_pass),
            wait=wait_random_exponential(multiplier=0.1, max=4),
            stop=stop_after_delay(retry_s) & stop_after_attempt(3),  # a stalled try outlasts the delay
            before_sleep=_note_try if self._retry_s is None else None,
            reraise=True,
        )
        try:
            return retrying(lambda: _called(call))
        except _ERRORS as error:
            # A copy and a find begin with a HEAD, whose reply has no body to hold a code.
            if _code_of(error) in ("NoSuchKey", "NoSuchUpload") or (
                _code_of(error) == "404" and verb in ("copy", "find")
            ):
                raise Missing(f"Cannot {verb} {self.uri(key)}: there is no such object") from error
            raise StorageFailed(f"Cannot {verb} {self.uri(key)}: {error}{_advice(error)}") from error

    def _may_pass(self, error: BaseException) -> bool:
        if _code_of(error) in _EXPIRED_CODES:  # Those in variables can never be renewed.
            credentials = self._session.get_credentials()
            return isinstance(credentials, RefreshableCredentials) and bool(credentials.token)
        return _is_transient(error)

    @cached_property
    def _prober(self) -> "S3Client":
        return new_session().client("s3", config=_CONFIG.merge(_PROBING))

    @cached_property
    def _copier(self) -> "S3Client":
        """A client that retries by itself, since boto3 copies a large object in parts and does not retry them."""
        return new_session().client("s3", config=_CONFIG.merge(Config(retries={"mode": "standard"})))

    @cached_property
    def _signer(self) -> "S3Client":
        """A client for the bucket's own host and region. A signature covers both, so a link cannot be redirected."""
        region, config = self.retried("find", "", self._region), _CONFIG
        if not self._public_url and self.client.meta.endpoint_url.endswith((".amazonaws.com", ".amazonaws.com.cn")):
            config = config.merge(Config(s3={"addressing_style": "virtual"}))  # or links use the global host
        return new_session().client("s3", region, endpoint_url=self._public_url, config=config)

    def _region(self) -> str | None:
        try:
            reply = self.client.head_bucket(Bucket=self.bucket)["ResponseMetadata"]["HTTPHeaders"]
        except aws.ClientError as error:  # An error reply names the region too.
            if _is_transient(error):
                raise
            reply = error.response["ResponseMetadata"]["HTTPHeaders"]
        return reply.get("x-amz-bucket-region")

    def _pages(self, folder: str, *, delimiter: str) -> Iterator["ListObjectsV2OutputTypeDef"]:
        prefix = self._prefix + (folder and f"{folder}/")
        ask = partial(self.client.list_objects_v2, Bucket=self.bucket, Prefix=prefix, Delimiter=delimiter)
        yield (page := self.retried("list", folder, ask))
        while token := page.get("NextContinuationToken"):
            yield (page := self.retried("list", folder, partial(ask, ContinuationToken=token)))


class _Writer:
    """Writes a multipart upload, holding one part in memory. A smaller object takes a single request."""

    def __init__(self, storage: S3Storage, key: str, full_key: str) -> None:
        self._client = storage.client
        self._retried = partial(storage.retried, "write", key)
        self._bucket = storage.bucket
        self._key = full_key
        self._buffer = io.BytesIO()
        self._parts: list[CompletedPartTypeDef] = []
        self._upload_id = ""

    def write(self, data: bytes) -> None:
        rest = memoryview(data).cast("B")
        # Parts double every thousand, so that S3's 10,000 of them hold its largest object.
        while len(rest) >= (room := (_FIRST_PART_BYTES << (len(self._parts) // 1000)) - self._buffer.tell()):
            self._buffer.write(rest[:room])
            self._send_part()
            rest = rest[room:]
        self._buffer.write(rest)

    def finish(self) -> None:
        if not self._parts:
            body = self._buffer.getvalue()
            self._retried(lambda: self._client.put_object(Bucket=self._bucket, Key=self._key, Body=body))
            return
        if self._buffer.tell():
            self._send_part()
        try:
            self._retried(
                lambda: self._client.complete_multipart_upload(
                    Bucket=self._bucket,
                    Key=self._key,
                    UploadId=self._upload_id,
                    MultipartUpload={"Parts": self._parts},
                )
            )
        except Missing:  # a try whose reply was lost may have completed it
            self._retried(lambda: self._client.head_object(Bucket=self._bucket, Key=self._key))

    def abort(self) -> None:
        if self._upload_id:
            with suppress(aws.BotoCoreError, aws.ClientError):  # left for the retention sweep
                self._client.abort_multipart_upload(Bucket=self._bucket, Key=self._key, UploadId=self._upload_id)

    def _send_part(self) -> None:
        if not self._upload_id:
            begin = partial(self._client.create_multipart_upload, Bucket=self._bucket, Key=self._key)
            self._upload_id = self._retried(begin)["UploadId"]
        # The next part overwrites this one, since a new buffer would have to fault in all of its pages.
        self._buffer.truncate()
        self._buffer.seek(0)
        number, body = len(self._parts) + 1, self._buffer.getvalue()
        reply = self._retried(
            lambda: self._client.upload_part(
                Bucket=self._bucket, Key=self._key, UploadId=self._upload_id, PartNumber=number, Body=body
            )
        )
        self._parts.append({"PartNumber": number, "ETag": reply["ETag"]})


class _Reader:
    """Reads an object in chunks. After a broken connection, the next read asks for the rest of it."""

    def __init__(self, storage: S3Storage, full_key: str, start: int, stop: int | None) -> None:
        self._get = partial(storage.client.get_object, Bucket=storage.bucket, Key=full_key)
        self._position = start
        self._last = "" if stop is None else str(stop - 1)
        self._body: StreamingBody | None = None
        self._etag: str | None = None

    def read(self) -> bytes:
        if self._body is None:
            ranged = self._position or self._last
            reply = self._get(Range=f"bytes={self._position}-{self._last}") if ranged else self._get()
            if ranged and not reply.get("ContentRange", "").startswith(f"bytes {self._position}-"):
                raise StorageFailed(f"The S3 server ignored the range that was asked of {self._get.keywords['Key']}")
            if self._etag not in (None, reply["ETag"]):
                raise StorageFailed(f"{self._get.keywords['Key']} was replaced while it was being read")
            self._body, self._etag = reply["Body"], reply["ETag"]
        try:
            chunk = self._body.read(CHUNK_BYTES)
        except _CONNECTION_ERRORS:
            self.close()
            raise
        self._position += len(chunk)
        return chunk

    def close(self) -> None:
        if self._body is not None:
            self._body.close()
            self._body = None


def _code_of(error: BaseException) -> str:
    return error.response.get("Error", {}).get("Code", "") if isinstance(error, aws.ClientError) else ""


def _advice(error: BaseException) -> str:
    if isinstance(error, aws.NoCredentialsError):
        on_ec2 = ", or AWS_EC2_METADATA_DISABLED=false to use this machine's EC2 role"
        unasked = os.environ.get("AWS_EC2_METADATA_DISABLED") == "true"
        return "; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY" + (on_ec2 if unasked else "")
    code = _code_of(error)
    if code in _ADVICE:
        return _ADVICE[code]
    if code.isdigit() or isinstance(error, (aws.ConnectionError, ResponseParserError)):  # The reply was not from S3.
        return "; check that an S3 server answers at AWS_ENDPOINT_URL"
    return ""


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, aws.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return status in (429, 500, 502, 503, 504) or _code_of(error) in _TRANSIENT_CODES
    return isinstance(error, (*_CONNECTION_ERRORS, aws.CredentialRetrievalError))


def _called(call: Callable[[], T]) -> T:
    try:
        return call()
    except RuntimeError as error:  # botocore has no class for credentials that are still expired once renewed
        if "still expired" in str(error):
            raise aws.CredentialRetrievalError(provider="their source", error_msg="they have expired") from error
        raise


def _note_try(state: RetryCallState) -> None:
    assert state.outcome
    outages.note_try(state.seconds_since_start or 0, _outline(state.outcome.exception() or Exception()))


def _outline(error: BaseException) -> str:
    """Return what went wrong without the request's URL, since every owner may see it."""
    if _code_of(error) in _EXPIRED_CODES or isinstance(error, aws.CredentialRetrievalError):
        return "Its credentials have expired"
    return f"It answers with the error {code}" if (code := _code_of(error)) else "It does not answer"
