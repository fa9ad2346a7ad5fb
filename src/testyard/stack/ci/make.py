"""Makefiles: the recipes that build an image or install packages, with their variables."""

import posixpath
import re
from fnmatch import fnmatchcase

from testyard.stack.ci.jobs import MAX_CELLS, CiJob, Discovered
from testyard.stack.files import CHECKOUT, Unreadable
from testyard.stack.shell.words import closing
from testyard.stack.text import MAX_LENGTH, Text, joined

MAKEFILES = r"(^|/)([Mm]akefile|GNUmakefile)$"

_ASSIGNMENT = re.compile(
    r"(?:(?P<target>[^\s:=][^:=]*):(?!=)\s*)?(?:(?:export|override)\s+)?"
    r"(?P<name>[\w.-]+)\s*(?P<operator>[:?+!]?=)\s*"
)
_MATTERS = re.compile(r"\b(build|install)\b")
_MAX_EXPANSIONS = 20_000
_Setting = tuple[str, str, Text, bool]  # the arguments of `_Variables.assign`


class _Variables:
    def __init__(self, values: dict[str, Text]) -> None:
        self.values = values
        self._expansions = 0

    def assign(self, name: str, operator: str, value: Text, is_certain: bool) -> None:
        if operator == "?=" and name in self.values:
            return
        if operator == "+=":
            value = joined([self.values.get(name, Text()), value], " ")
        value = self.expand(value) if operator == ":=" else value
        is_known = is_certain and operator != "!=" and len(value) <= MAX_LENGTH
        self.values[name] = value if is_known else Text.unknown(name)

    def expand(self, text: Text, within: tuple[str, ...] = ()) -> Text:
        self._expansions += 1
        if self._expansions > _MAX_EXPANSIONS:
            raise Unreadable("it takes too many steps to follow")
        parts, at = [], 0
        while 0 <= (start := text.find("$", at)) < len(text) - 1:
            parts.append(text.cut(at, start))
            if text[start + 1] in "({":
                at = closing(text, start + 1)
                parts.append(self._reference(text.cut(start + 2, at - 1), within))
            else:
                at = start + 2
                parts.append(Text("$") if text[start + 1] == "$" else Text.unknown("target"))
        whole = joined([*parts, text.cut(at)])
        return whole if len(whole) <= MAX_LENGTH else Text.unknown("long")

    def _reference(self, inside: Text, within: tuple[str, ...]) -> Text:
        if inside.startswith("if "):
            args = inside.cut(3).pieces(r"(?:\((?:[^()]|\([^()]*\))*\)|[^,])+")
            condition, then, otherwise, *_ = *args, Text(), Text(), Text()
            condition = self.expand(condition, within).trimmed()
            # What a command would compute is taken to be there, though its value is unknown.
            return self.expand(then if condition else otherwise, within)
        if not re.fullmatch(r"[\w.-]+", inside) or inside in within:
            return Text.unknown(inside.partition(" ")[0], inside.at(0))
        return self.expand(self.values.get(inside, Text()), (*within, inside))


def read_makefile(found: Discovered, path: str) -> None:
    folder = posixpath.dirname(path)
    shared = _Variables({"CURDIR": Text(posixpath.join(CHECKOUT, folder))})
    specific: dict[str, list[_Setting]] = {}  # by the pattern of the targets
    recipes: list[tuple[Text, list[Text]]] = []
    conditionals, in_define = 0, False
    for whole in found.repository.text(path).pieces(r"(?:\\\n|[^\n])+"):
        line = joined(whole.pieces(r"(?:[^\\\n]|\\(?!\n))+"), " ")
        if in_define or line.startswith("define "):
            in_define = not line.startswith("endef")
            continue
        if line.startswith("\t"):
            if recipes:
                recipes[-1][1].append(line.trimmed("\t @-+"))
            continue
        line = line.around("#")[0].trimmed()
        conditionals += bool(re.match(r"ifn?(eq|def)\b", line)) - (line == "endif")
        if match := _ASSIGNMENT.match(line):
            setting = match["name"], match["operator"], line.cut(match.end()), not conditionals
            if match["target"]:
                specific.setdefault(match["target"].strip(), []).append(setting)
            else:
                shared.assign(*setting)
        elif ":" in line:
            recipes.append((line.around(":")[0], []))
    for target, lines in recipes:
        commands = (line for line in lines if line and not line.startswith("#"))
        # Each line has a shell of its own.
        script = joined(joined([Text("("), one, Text("\n)\n", one.at(0))]) for one in commands)
        if not _MATTERS.search(script):
            continue
        for name in _instances(target, specific)[:MAX_CELLS]:
            variables = _Variables(dict(shared.values))
            for pattern, settings in specific.items():
                for setting in settings if fnmatchcase(name, pattern.replace("%", "*")) else ():
                    variables.assign(*setting)
            job = CiJob(found, f"make {name}", target.at(0), by_ci=False)
            job.shell({}, folder).run(variables.expand(script))
            job.finish()


def _instances(target: str, specific: dict[str, list[_Setting]]) -> list[str]:
    """`%_build` with variables for `rocky_%` is also `rocky_build`."""
    names = [target]
    if target.startswith("%"):
        stems = (pattern.rstrip("%") for pattern in specific if pattern.endswith("%"))
        names += [stem + target[1:].lstrip(stem[-1:]) for stem in stems]
        names += [name for name in specific if fnmatchcase(name, target.replace("%", "*"))]
    return list(dict.fromkeys(names))
