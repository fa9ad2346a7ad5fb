"""Names that are given a plain value in Groovy, `.properties`, `.env` and Makefiles."""

import re
from dataclasses import dataclass

from testyard.stack.files import Repository
from testyard.stack.text import Text

_FILES = r"\.(groovy|properties|env|mk)$|(^|/)(Jenkinsfile[^/]*|[Mm]akefile)$"
_GROOVY = r"\.groovy$|(^|/)Jenkinsfile[^/]*$"
_INSTALL = r"\bpip3? install (?:[\w =.,+:/@*-]|\$\{?[\w.]+\}?)+"
_ASSIGNMENT = re.compile(
    r"""(?m)^[ \t]*(?:#|//).*|\b(?P<name>[A-Za-z_]\w*+)[ \t]*+(?:[?:]?=|:(?=[ "']))[ \t]*+"""
    r"""(?:env\.\w+ *\?: *)?(?:"(?P<a>[^"\n]*)"|'(?P<b>[^'\n]*)'|(?P<c>[^\s"'(\[=]+)[ \t]*$)"""
)
_IMAGE = re.compile(r"[a-z0-9][\w.:-]*(/[\w.-]+)+:[\w][\w.${}-]*")


@dataclass(frozen=True)
class Assignment:
    name: str
    value: Text

    @property
    def is_image(self) -> bool:
        return _IMAGE.fullmatch(self.value) is not None

    def names(self, argument: str) -> bool:
        """Groovy would call TORCH_INSTALL_TYPE torchInstallType."""
        return self.name.replace("_", "").lower() == argument.replace("_", "").lower()


def read_assignments(repository: Repository) -> list[Assignment]:
    found = []
    for path in repository.named(_FILES):
        text = repository.text(path)
        for match in _ASSIGNMENT.finditer(text):
            if match["name"] and match.lastgroup:
                found.append(Assignment(match["name"], text.group(match, match.lastgroup)))
    return found


def install_commands(repository: Repository) -> list[Text]:
    """The pip commands within Groovy's strings, each on its own."""
    texts = map(repository.text, repository.named(_GROOVY))
    lines = (line for text in texts for line in text.lines() if "pip" in line)
    active = (line for line in lines if not line.lstrip().startswith(("//", "*", "#")))
    return [command for line in active for command in line.pieces(_INSTALL)]
