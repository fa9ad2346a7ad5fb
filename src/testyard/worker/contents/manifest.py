"""Describes an image as the project's own files in it, and digests of everything else.

A file is left out of the digests only if it lies in one of the `places`, where tests are watched.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ..folder import write_whole
from .copies import Context, Layer, LayerReader
from .layers import opened
from .wheel import digest_of, without_version

PATH = ".testyard/image.json"  # under which it is kept among the artifacts
MAX_BYTES = 64 << 20
_SHARED = re.compile(
    r"|/(etc|home|opt|root|srv|tmp|var)|(/usr)?(/local)?(/(s?bin|lib|lib64|share|include))?"
    r"|.*/(site|dist)-packages"
)
_OF_THE_BUILD = ("Labels", "Image", "Hostname")  # No process in a container sees these.


@dataclass(frozen=True)
class Manifest:
    image: str
    files: dict[str, str]  # by absolute path: the id
    places: list[str]  # the folders and single files that hold all of those
    binaries: str  # the digest of the compiled files that the Dockerfile added
    rest: str


@lru_cache(maxsize=8)
def load(stored: Path) -> Manifest:
    """A job wrote it, so it may be anything. Raises `OSError` or `ValueError`."""
    try:
        if stored.stat().st_size <= MAX_BYTES:
            one = Manifest(**json.loads(stored.read_bytes()))
            texts = (one.image, one.binaries, one.rest, *one.places, *one.files.values())
            are_absolute = all(path.startswith("/") for path in (*one.places, *one.files))
            if all(isinstance(text, str) for text in texts) and are_absolute:
                return one
    except (TypeError, AttributeError, RecursionError):
        pass
    raise ValueError("the list of the image's files is too long, or damaged")


class Describer:
    """It notes in `memo` the digests of each layer that holds nothing of the project."""

    def __init__(self, memo: Path, context: str, scratch: Path) -> None:
        self._memo, self._context, self._scratch = memo, Context(context), scratch
        memo.mkdir(parents=True, exist_ok=True)

    def take_whole(self, layers: Iterable[str]) -> None:
        """Those of a base image are never read."""
        for name in layers:
            self._note(name, Layer(rest=name))

    def describe(self, runtime: str, image: str, archive: Path | None) -> Manifest:
        def is_known(name: str) -> bool:
            return self._noted(name).exists()

        layers = []
        with opened(runtime, image, archive, self._scratch, is_known) as (config, open_layer):
            for at, name in enumerate(config["rootfs"]["diff_ids"]):
                if is_known(name):
                    layers.append(Layer(**json.loads(self._noted(name).read_bytes())))
                    continue
                with open_layer(at) as file:
                    layers.append(LayerReader(self._context, self._scratch).read(file))
                if not layers[-1].files:
                    self._note(name, layers[-1])
        settings = {k: v for k, v in config.get("config", {}).items() if k not in _OF_THE_BUILD}
        platform = [config.get(key) for key in ("architecture", "variant", "os")]
        places = _places(layers)
        # No test is watched beyond the places, so a new one may matter to any.
        layout = sorted(map(without_version, places))
        return Manifest(
            image=image,
            files={path: content for one in layers for path, content in one.files.items()},
            places=places,
            binaries=digest_of([one.binaries for one in layers]),
            rest=digest_of([[one.rest for one in layers], settings, platform, layout]),
        )

    def _noted(self, name: str) -> Path:
        return self._memo / f"{name.rpartition(':')[2]}.layer"

    def _note(self, name: str, layer: Layer) -> None:
        write_whole(self._noted(name), json.dumps(vars(layer)).encode())


def _places(layers: list[Layer]) -> list[str]:
    """As narrow as it takes to keep other packages out, whose code would fill the records."""
    sites = {site for layer in layers for site in layer.sites}
    found = set()
    for path, place in (one for layer in layers for one in layer.roots.items()):
        while place != path and (
            _SHARED.fullmatch(place) or any(site.startswith(f"{place}/") for site in sites)
        ):
            place += "/" + path[len(place) + 1 :].partition("/")[0]
        found.add(place)
    return sorted(one for one in found if found.isdisjoint(map(str, Path(one).parents)))
