"""`muster download`"""

import re
from typing import Annotated

from typer import Argument, BadParameter, Option

from muster.cli.options import (
    AsJson,
    Detach,
    Labels,
    Name,
    Revision,
    Settings,
    Workers,
)
from muster.cli.starting import follow, start


def download(
    manifest: Annotated[
        str, Argument(help="A list or table of URLs, a folder of them, an S3 prefix, or hf://[datasets/]ORG/NAME.")
    ],
    output: Annotated[str | None, Option("--output", "-o", help="A folder or S3 prefix for a copy.")] = None,
    format: Annotated[str | None, Option(help="webdataset, files or parquet.")] = None,
    shard_size: Annotated[int | None, Option(help="Rows in each shard.")] = None,
    url_column: str | None = None,
    caption_column: str | None = None,
    patterns: Annotated[list[str] | None, Option("--pattern", help="Of files in a prefix or repository.")] = None,
    revision: Revision = None,
    content: Annotated[str | None, Option(help="any, or image to verify each file.")] = None,
    resize: Annotated[int | None, Option(help="Pixels of an image's shorter side.")] = None,
    max_bytes: Annotated[int | None, Option(help="Of one file.")] = None,
    max_failure_rate: Annotated[float | None, Option(help="The share of rows that may fail.")] = None,
    request_timeout_s: Annotated[float | None, Option(help="For one whole request.")] = None,
    per_host_rps: Annotated[float | None, Option(help="Requests a second to one host, over all workers.")] = None,
    headers: Annotated[
        list[str] | None, Option("--header", metavar="'HOST=NAME: VALUE'", help="Goes to that host alone.")
    ] = None,
    robots_txt: Annotated[bool, Option("--robots-txt", help="Obey each site's robots.txt.")] = False,
    workers: Workers = None,
    name: Name = None,
    labels: Labels = None,
    settings: Settings = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Fetch many files into WebDataset shards, plain files or Parquet."""
    job = start(
        "download",
        labels,
        settings,
        manifest=manifest,
        output=output,
        format=format,
        shard_size=shard_size,
        url_column=url_column,
        caption_column=caption_column,
        patterns=patterns,
        revision=revision,
        content=content,
        resize=resize,
        max_bytes=max_bytes,
        max_failure_rate=max_failure_rate,
        request_timeout_s=request_timeout_s,
        per_host_rps=per_host_rps,
        headers=_headers_by_host(headers or []),
        robots_txt=robots_txt,
        workers=workers,
        name=name,
    )
    follow(job, detach, as_json)


def _headers_by_host(texts: list[str]) -> dict[str, dict[str, str]]:
    by_host: dict[str, dict[str, str]] = {}
    for text in texts:
        if not (parts := re.fullmatch(r"([^=\s]+)=([^:]+):(.*)", text, re.DOTALL)):
            raise BadParameter("write it like 'data.example.com=Authorization: Bearer TOKEN'", param_hint="--header")
        by_host.setdefault(parts[1], {})[parts[2].strip()] = parts[3]
    return by_host
