"""`muster download`"""

import re
from typing import Annotated

from typer import Argument, BadParameter, Option

from muster.cli.job_command import Keywords, job_command
from muster.cli.options import (
    Revision,
    one_of,
)


@job_command
def download(
    manifest: Annotated[
        str, Argument(help="A list or table of URLs, a folder of them, an S3 prefix, or hf://[datasets/]ORG/NAME.")
    ],
    output: Annotated[str | None, Option("--output", "-o", help="A folder or S3 prefix for a copy.")] = None,
    format: Annotated[
        str | None,
        Option(help="webdataset, files or parquet.", autocompletion=one_of("webdataset", "files", "parquet")),
    ] = None,
    shard_size: Annotated[int | None, Option(help="Rows in each shard.")] = None,
    encoding: Annotated[str | None, Option(help="Of the manifest, such as cp1250. [default: utf-8]")] = None,
    url_column: Annotated[str | None, Option(help="It is guessed if left out.")] = None,
    caption_column: Annotated[str | None, Option(help="[default: caption]")] = None,
    patterns: Annotated[list[str] | None, Option("--pattern", help="Of files in a prefix or repository.")] = None,
    revision: Revision = None,
    content: Annotated[str | None, Option(help="any, or image to verify each file.")] = None,
    resize: Annotated[int | None, Option(help="Pixels of an image's shorter side.")] = None,
    dedupe: Annotated[
        str | None,
        Option(help="Keep the first row with each url, or content.", autocompletion=one_of("url", "content")),
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="DATA", help="Leave out the files of this dataset, such as a test set.")
    ] = None,
    exclude_split: Annotated[str | None, Option(help="Of each excluded dataset, such as test.")] = None,
    min_size: Annotated[int | None, Option(help="Leave out images with a shorter side, in pixels.")] = None,
    max_aspect_ratio: Annotated[float | None, Option(help="Leave out images that are more oblong.")] = None,
    max_bytes: Annotated[int | None, Option(help="Of one file.")] = None,
    max_failure_rate: Annotated[float | None, Option(help="The share of rows that may fail.")] = None,
    request_timeout_s: Annotated[float | None, Option(help="For one whole request.")] = None,
    per_host_rps: Annotated[float | None, Option(help="Requests a second to one host, over all workers.")] = None,
    headers: Annotated[
        list[str] | None, Option("--header", metavar="'HOST=NAME: VALUE'", help="Goes to that host alone.")
    ] = None,
    robots_txt: Annotated[bool, Option("--robots-txt", help="Obey each site's robots.txt.")] = False,
) -> Keywords:
    """Fetch many files into WebDataset shards, plain files or Parquet.

    \b
    Examples:
      muster download urls.csv --resize 256 -o shards/ -n 4
      muster download urls.csv --dedupe content --exclude test/ --min-size 64
      muster download hf://datasets/ORG/NAME --pattern 'data/*.parquet' --format files
    """
    if exclude_split and not exclude:
        raise BadParameter("--exclude-split needs --exclude")
    excluded = [{"data": data, "split": exclude_split} for data in exclude or []]
    return {"headers": _headers_by_host(headers or []), "exclude": excluded or None, "exclude_split": None}


def _headers_by_host(texts: list[str]) -> dict[str, dict[str, str]]:
    by_host: dict[str, dict[str, str]] = {}
    for text in texts:
        if not (parts := re.fullmatch(r"([^=\s]+)=([^:]+):(.*)", text, re.DOTALL)):
            raise BadParameter("write it like 'data.example.com=Authorization: Bearer TOKEN'", param_hint="--header")
        by_host.setdefault(parts[1], {})[parts[2].strip()] = parts[3]
    return by_host
