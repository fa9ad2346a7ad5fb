"""The variables, functions and folder of a shell, and how its last command ended."""

from enum import Enum

from msgspec import Struct
from msgspec.structs import replace
from tree_sitter import Node

from testyard.stack.files import resolve
from testyard.stack.shell.words import Value
from testyard.stack.text import MAX_LENGTH, Text


class Status(Enum):
    YES = "yes"
    NO = "no"
    MAYBE = "maybe"
    LIKELY = "likely"  # a step that is expected to work, as what stands before `&&` mostly is

    @classmethod
    def of(cls, answer: bool | None) -> "Status":
        return cls.MAYBE if answer is None else cls.YES if answer else cls.NO

    @property
    def answer(self) -> bool | None:
        return {Status.YES: True, Status.NO: False}.get(self)


class Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, word: str, failed: bool) -> None:
        self.word = word
        self.failed = failed


class ShellState(Struct):
    """What a subshell cannot change for its parent."""

    variables: dict[str, Value]
    exported: set[str]
    folder: str
    arguments: list[Text] | None = None
    functions: dict[str, tuple[Node, Text]] = {}
    folders: tuple[str, ...] = ()

    def copy(self) -> "ShellState":
        variables, exported = dict(self.variables), set(self.exported)
        return replace(self, variables=variables, exported=exported, functions=dict(self.functions))

    def lookup(self, name: str) -> Value | None:
        arguments = self.arguments
        if name == "PWD":
            return Text(self.folder)
        if arguments is None or name == "0" or not (name.isdecimal() or name in "@*#"):
            return self.variables.get(name)
        if name == "#":
            return Text(str(len(arguments)))
        return arguments if name in "@*" else next(iter(arguments[int(name) - 1 :]), Text())

    def assign(self, name: str, value: Value) -> None:
        size = sum(map(len, value)) + len(value) if isinstance(value, list) else len(value)
        self.variables[name] = value if size <= MAX_LENGTH else Text.unknown(name)

    def move(self, builtin: str, args: list[Text]) -> None:
        """To another folder, or along the arguments."""
        match builtin:
            case "cd" | "pushd":
                self.folders += (self.folder,) if builtin == "pushd" else ()
                is_plain = args and args[-1] != "-"
                self.folder = resolve(self.folder, args[-1] if is_plain else "~")
            case "popd" if self.folders:
                self.folder, self.folders = self.folders[-1], self.folders[:-1]
            case "shift" if self.arguments is not None:
                count = int(args[0][:4]) if args and args[0].isdecimal() else 1
                self.arguments = self.arguments[count:]
            case "set" if args[:1] == ["--"]:
                self.arguments = args[1:] if all(word.known for word in args) else None

    def absorb(self, other: "ShellState") -> None:
        for name in self.variables.keys() | other.variables.keys():
            mine, theirs = self.variables.get(name), other.variables.get(name)
            if mine == theirs:
                continue
            if isinstance(mine, list) and isinstance(theirs, list):
                self.variables[name] = [*(one for one in mine if one in theirs), Text.unknown(name)]
            else:
                self.variables[name] = Text.unknown(name)
        self.exported |= other.exported
        self.functions |= other.functions
        if self.folder != other.folder:
            self.folder = Text.unknown("PWD")
        if self.arguments != other.arguments:
            self.arguments = None
