"""The least that a downloader can do: aiohttp, SHA-256 and tarfile, with no order, retries or metadata."""

import asyncio
import hashlib
import io
import sys
import tarfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import aiohttp
import uvloop

PROCESSES = 2
CONNECTIONS = 128


async def download(urls, path):
    async def fetch_some():
        for number, url in pending:
            async with session.get(url, raise_for_status=True) as response:
                data = await response.read()
            member = tarfile.TarInfo(f"{number}-{hashlib.sha256(data).hexdigest()}.jpg")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))

    pending = enumerate(urls)
    with tarfile.open(path, "w", copybufsize=2**20) as tar:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(fetch_some() for _ in range(CONNECTIONS)))


def share(number):
    urls = Path(sys.argv[1]).read_text().split()[number::PROCESSES]
    uvloop.run(download(urls, Path(sys.argv[2], f"{number}.tar")))


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir()
    with ProcessPoolExecutor(PROCESSES) as processes:
        list(processes.map(share, range(PROCESSES)))
