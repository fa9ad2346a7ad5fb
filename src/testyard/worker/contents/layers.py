"""Opens the config and the layers of an image, without reading those that are known already."""

from __future__ import annotations

import json
import subprocess
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

# The image's config, and what opens the tar file of the layer at an index.
Opened = tuple[dict[str, Any], Callable[[int], IO[bytes]]]


def layers_of(runtime: str, image: str) -> list[str]:
    """Their digests, from the lowest. None are listed if this machine lacks the image."""
    ask = [runtime, "image", "inspect", "--format={{json .RootFS.Layers}}", "--", image]
    done = subprocess.run(ask, capture_output=True)
    return [] if done.returncode else json.loads(done.stdout) or []


@contextmanager
def opened(
    runtime: str, image: str, archive: Path | None, scratch: Path, is_known: Callable[[str], bool]
) -> Iterator[Opened]:
    """`archive` is the image as `save` wrote it, if there is one."""
    if not archive and runtime == "podman":
        yield _pushed(image, scratch, is_known)
        return
    if not archive:
        archive = scratch / "image.tar"
        subprocess.run([runtime, "save", "--output", str(archive), image], check=True)
    with tarfile.open(archive) as tar:

        def member(name: str) -> IO[bytes]:
            if file := tar.extractfile(name):
                return file
            raise ValueError(f"{name} is no file")

        manifest = json.load(member("manifest.json"))[0]
        yield json.load(member(manifest["Config"])), lambda at: member(manifest["Layers"][at])


def _pushed(image: str, folder: Path, is_known: Callable[[str], bool]) -> Opened:
    """Podman copies no layer whose name is in the folder already, so an empty file spares it."""

    def blob(digest: str) -> Path:
        return folder / "blobs" / digest.replace(":", "/")

    for layer in filter(is_known, layers_of("podman", image)):
        blob(layer).parent.mkdir(parents=True, exist_ok=True)
        blob(layer).touch()
    push = ["podman", "push", "--quiet", "--compression-format=gzip", image, f"oci:{folder}"]
    subprocess.run(push, check=True)
    index = json.loads((folder / "index.json").read_bytes())
    manifest = json.loads(blob(index["manifests"][0]["digest"]).read_bytes())
    config = json.loads(blob(manifest["config"]["digest"]).read_bytes())
    return config, lambda at: blob(manifest["layers"][at]["digest"]).open("rb")
