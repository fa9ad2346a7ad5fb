"""The values that reading gives: the builds that are asked for, and what ends up installed."""

from typing import Literal

from msgspec import Struct, structs
from packaging.markers import Marker
from packaging.specifiers import SpecifierSet

from testyard.core.model.errors import Source
from testyard.stack.text import Text

Kind = Literal["base", "arg", "env", "pip", "conda", "apt", "git", "file", "run"]


class Package(Struct, frozen=True):
    name: str
    text: Text  # as written, with variables expanded
    specifier: SpecifierSet | None  # None if it depends on something unknown
    source: Source  # of the version, or of the name if there is none
    marker: Marker | None = None
    is_constraint: bool = False  # it limits the version, but installs nothing
    index: Text | None = None  # the index or channel that is named for it alone
    build: Text | None = None  # the local version, as cu128, or conda's build string
    is_conda: bool = False

    @property
    def exact(self) -> str | None:
        pins = (one.version for one in self.specifier or () if one.operator in ("==", "==="))
        return next((version for version in pins if "*" not in version), None)

    @property
    def version(self) -> str:
        if self.specifier is None:
            return self.text.shown
        return self.exact or str(self.specifier) or "unpinned"


class Include(Struct, frozen=True):
    """A requirements or constraints file that is not where it is looked for."""

    name: Text
    path: str
    is_certain: bool  # no earlier step can have made it
    lacking: str | None = None  # the build copies it from this path, which the repository lacks


class Install(Struct):
    """What one resolver is given at once."""

    source: Source
    packages: list[Package] = []
    indexes: list[Text] = []  # those that serve every package
    missing: list[Include] = []
    included: set[Source] = set()  # the lines whose files were found
    guards: tuple[str, ...] = ()
    place: tuple[str, ...] = ()  # tells the Python environments of one image apart
    python: Text | None = None
    resolves: bool = True  # not with --no-deps
    hides_pypi: bool = False  # what one of its indexes has is not looked for on PyPI
    keeps: set[str] = set()  # installed already, and left alone if the version is admitted
    upgrades: bool = False  # it replaces even what is admitted, as with -U
    lock: str | None = None  # the repository's file that settles the versions left open

    @property
    def all_indexes(self) -> list[Text]:
        own = (one for one in self.packages if not one.is_conda and not one.is_constraint)
        named = {(one.index, one.index.at(0)): one.index for one in own if one.index}
        return [*self.indexes, *named.values()]


class StackEnvironment(Struct):
    """A stage of an image, a CI job, a matrix cell, or a file on its own."""

    base: Text | None = None
    toolkits: list[Text] = []  # CUDA versions besides the base's
    pythons: list[Text] = []
    tensorrt: Text | None = None  # as a variable names it
    installs: list[Install] = []
    contents: dict[tuple[Kind, str], str] = {}
    locks: list[str] = []
    steps: list[tuple[str, Source]] = []
    may_generate: bool = False  # a program has run that can write any file

    def copy(self) -> "StackEnvironment":
        fields = structs.asdict(self).items()
        own = {name: value.copy() for name, value in fields if isinstance(value, list | dict)}
        return structs.replace(self, **own)


class BuildRequest(Struct, frozen=True):
    """A build that a job, a stage or a make target asks for."""

    dockerfile: str
    source: Source
    origin: str = ""  # the job, stage or make target; empty for the Dockerfile's defaults
    target: str | None = None
    args: tuple[tuple[Text, Text], ...] = ()
    context: str | None = None
    by_ci: bool = False
    has_all_args: bool = False
    is_guess: bool = False  # a mode that the scripts offer, though nothing is seen to ask for it


class Build(Struct):
    request: BuildRequest
    target: str
    stages: dict[str, StackEnvironment]  # the target's, then those that it copies from
    undeclared: list[Text]  # arguments that the Dockerfile never asks for
    modes: list[tuple[str, Text]]  # other values that the scripts expect of an argument
    origins: list[BuildRequest] = []  # all that ask for just this

    @property
    def image(self) -> StackEnvironment:
        return self.stages[self.target]

    @property
    def by_ci(self) -> bool:
        return any(request.by_ci for request in self.origins)

    @property
    def built_by(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(request.origin for request in self.origins if request.origin))


class Setup(Struct):
    """An environment that is no image build."""

    kind: Literal["job", "cell", "file"]
    name: str
    source: Source
    environment: StackEnvironment
