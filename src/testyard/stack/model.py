"""What a repository declares about its version stack, and the facts that it is held against."""

from msgspec import Struct

from testyard.core.model.errors import Source


class TorchRelease(Struct, frozen=True, forbid_unknown_fields=True):
    """An empty field is a fact that is not known."""

    version: str  #: The version of torch.
    torchvision: tuple[str, ...] = ()  #: The torchvision versions that go with it.
    torchaudio: tuple[str, ...] = ()  #: The torchaudio versions that go with it.
    triton: tuple[str, ...] = ()  #: The triton versions that go with it.
    cuda: tuple[str, ...] = ()  #: The CUDA versions for which it is built.
    default_cuda: str = ""  #: The build that pip takes when it is given no index.
    python_min: str = ""  #: The oldest Python that it supports.
    python_max: str = ""  #: The newest Python that it supports.


class KnownImage(Struct, frozen=True, forbid_unknown_fields=True):
    name: str  #: A pattern for the image's name and tag.
    cuda: str = ""  #: The version of CUDA in the image.
    torch: str = ""  #: The version of torch in the image.
    python: str = ""  #: The version of Python in the image.
    tensorrt: str = ""  #: The version of TensorRT in the image.


class CudaRelease(Struct, frozen=True, forbid_unknown_fields=True):
    version: str  #: The version of CUDA.
    min_driver: str  #: The oldest driver on which it runs.
    toolkit_driver: str = ""  #: The driver that comes with its toolkit.


class Place(Struct, frozen=True, forbid_unknown_fields=True):
    """Where a coupled value is written."""

    file: str  #: A path or a path pattern. Lines that are comments are skipped.
    text: str  #: The text to find. `{}` marks a version number, and `{word}` a whole tag or hash.
    under: str = ""  #: Search only the lines that are indented below a line with this text.


class Coupling(Struct, frozen=True):
    leader: Place  #: The place that sets the value.
    followers: tuple[Place, ...]  #: The places that must have one of the leader's values.
    source: Source
    reason: str = ""  #: Why they must agree, for the finding's message.


class DeclaredBuild(Struct, frozen=True):
    """A stage that builds an image."""

    stage: str
    dockerfile: str
    target: str | None
    args: tuple[tuple[str, str, Source], ...]
    source: Source


class StackSettings(Struct, frozen=True):
    exclude: tuple[str, ...] = ()  #: Path patterns of files that give no builds and no findings.
    #: Patterns of image names that get a `staging-image` warning. Only `*` is special.
    staging: tuple[str, ...] = ("*staging*",)
    couplings: tuple[Coupling, ...] = ()
    torch: tuple[TorchRelease, ...] = ()
    images: tuple[KnownImage, ...] = ()
    cuda: tuple[CudaRelease, ...] = ()
    builds: tuple[DeclaredBuild, ...] = ()
