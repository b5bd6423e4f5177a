"""Muster's three jobs on the UCI handwritten digits that come with scikit-learn. It needs no network.

The images are served on loopback and downloaded into shards. A small CNN is trained on the first
1,200, analysed, and evaluated on the other 597 by two ranks.
"""

import io
import json
import sys
import tarfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import digits_cnn
import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_digits

import muster

TRAINING_IMAGES = 1200
MODEL = {"model": "python:digits_cnn:build", "code": Path(digits_cnn.__file__)}


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    digits = load_digits()
    print("Starting Muster...", flush=True)
    with (
        serving([png(image) for image in digits.images]) as site,
        muster.local(home=folder / "home", cpus=2, allow_networks=["127.0.0.1/32"]) as client,
    ):
        rows = [f"{site}/{number}.png,{label}" for number, label in enumerate(digits.target)]
        downloads = {}
        for part, part_rows in {"train": rows[:TRAINING_IMAGES], "test": rows[TRAINING_IMAGES:]}.items():
            manifest = folder / f"{part}.csv"
            manifest.write_text("\n".join(["url,label", *part_rows]) + "\n")
            downloads[part] = client.download(manifest, shard_size=200, workers=2, name=f"digits {part}")
        for part, job in downloads.items():
            fetched = job.wait().result
            print(f"download  {part}: {fetched.succeeded:,} of {fetched.rows:,} images in {fetched.shards} shards")

        weights = folder / "digits_cnn.safetensors"
        save_file(train(*read_shards(downloads["train"])).state_dict(), weights)

        analysis = client.analyze(**MODEL, inputs=[{"shape": [1, 1, 8, 8]}])
        counted = analysis.wait().result
        print(f"analyze   {counted.macs:,} MACs, {counted.flops:,} FLOPs, {counted.parameters.total:,} parameters")

        evaluation = client.evaluate(
            **MODEL, weights=weights, task="image-classification", data=downloads["test"], workers=2
        )
        scored = evaluation.wait().result
        metrics = ", ".join(f"{name} {value:.4f}" for name, value in scored.metrics.items())
        print(f"evaluate  {scored.samples} samples on {evaluation.resources.workers} ranks: {metrics}")

        print("\nArtifacts:")
        for job in (*downloads.values(), analysis, evaluation):
            artifacts = job.artifacts()
            print(f"  {job.kind:9} {len(artifacts):2} files in {artifacts[0].uri.rpartition('/')[0]}")


def png(digit: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray((digit * 255 / 16).round().astype(np.uint8)).save(file, "PNG")
    return file.getvalue()


@contextmanager
def serving(images: list[bytes]) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self) -> None:
            image = images[int(Path(self.path).stem)]
            self.send_response(200)
            self.send_header("Content-Length", str(len(image)))
            self.end_headers()
            self.wfile.write(image)

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def read_shards(download: muster.Job) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = [], []
    for shard in (artifact.name for artifact in download.artifacts() if artifact.name.endswith(".tar")):
        with tarfile.open(fileobj=io.BytesIO(download.read_artifact(shard))) as tar:
            for member in tar:
                if member.name.endswith(".png"):
                    images.append(np.array(Image.open(tar.extractfile(member))))
                else:
                    labels.append(int(json.load(tar.extractfile(member))["label"]))
    return torch.tensor(np.stack(images))[:, None] / 255, torch.tensor(labels)


def train(images: torch.Tensor, labels: torch.Tensor) -> torch.nn.Module:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # more only get in each other's way on a model this small
    model = digits_cnn.build()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(20):
        for batch in torch.randperm(len(labels)).split(64):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return model


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else ".demo").absolute())
