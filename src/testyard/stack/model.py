"""What a repository declares about its version stack, and the facts that it is held against."""

from msgspec import Struct

from testyard.core.model.errors import Source


class TorchRelease(Struct, frozen=True, forbid_unknown_fields=True):
    """An empty field is a fact that is not known."""

    version: str
    torchvision: tuple[str, ...] = ()
    torchaudio: tuple[str, ...] = ()
    triton: tuple[str, ...] = ()
    cuda: tuple[str, ...] = ()  # the builds that exist
    default_cuda: str = ""  # the build that pip takes when it is given no index
    python_min: str = ""
    python_max: str = ""


class KnownImage(Struct, frozen=True, forbid_unknown_fields=True):
    name: str  # a pattern for the name and tag
    cuda: str = ""
    torch: str = ""
    python: str = ""
    tensorrt: str = ""


class CudaRelease(Struct, frozen=True, forbid_unknown_fields=True):
    version: str
    min_driver: str
    toolkit_driver: str = ""


class Place(Struct, frozen=True, forbid_unknown_fields=True):
    """Where a coupled value is written."""

    file: str
    text: str
    under: str = ""


class Coupling(Struct, frozen=True):
    leader: Place
    followers: tuple[Place, ...]
    source: Source
    reason: str = ""


class DeclaredBuild(Struct, frozen=True):
    """A stage that builds an image."""

    stage: str
    dockerfile: str
    target: str | None
    args: tuple[tuple[str, str, Source], ...]
    source: Source


class StackSettings(Struct, frozen=True):
    exclude: tuple[str, ...] = ()
    staging: tuple[str, ...] = ("*staging*",)
    couplings: tuple[Coupling, ...] = ()
    torch: tuple[TorchRelease, ...] = ()
    images: tuple[KnownImage, ...] = ()
    cuda: tuple[CudaRelease, ...] = ()
    builds: tuple[DeclaredBuild, ...] = ()
