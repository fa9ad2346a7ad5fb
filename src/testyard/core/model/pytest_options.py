"""Tells pytest's options that only choose tests from those that may change them."""

import re
import shlex
from collections.abc import Iterable

from testyard.worker.narrowing import ONLY_DISPLAY

_WITH_VALUE = ("-k", "-m", "--deselect", "--ignore", "--ignore-glob")
_ATTACHED = re.compile(r"-[km].+|--(deselect|ignore|ignore-glob)=.*", re.DOTALL)


def words_of(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:  # pytest will say what is wrong with it
        return [text]


def without_display(args: Iterable[str]) -> list[str]:
    return words_of(ONLY_DISPLAY.sub("", shlex.join(args)))


def without_selection(args: Iterable[str]) -> list[str]:
    rest, words = [], iter(args)
    for word in words:
        if word in _WITH_VALUE:
            next(words, None)
        elif not _ATTACHED.fullmatch(word):
            rest.append(word)
    return rest
