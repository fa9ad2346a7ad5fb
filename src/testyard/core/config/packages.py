"""Checks the entries of a stage's `packages`. Only a job resolves them."""

import re

from testyard.core.config.files import Setting, odd_character
from testyard.core.model.errors import UsageError, suggest
from testyard.worker.node.environment.requirements import OPTIONS, split_option

_USER = re.compile(r"(https?)://([^/\s@]+)@")
_IN_QUERY = re.compile(r"://\S*[?&][\w-]*(token|key|secret|password|sig|signature)=(?!\$\{)", re.I)
_FROM_VARIABLES = re.compile(r"([^:]*:)?\$\{\w+\}")


def check_packages(setting: Setting) -> None:
    for entry, source in zip(setting.value, setting.sources_of(setting.value), strict=True):
        # A plan is stored and shown with all its keys, so the message does not quote the entry.
        users = (user for _, user in _USER.findall(entry))
        if _IN_QUERY.search(entry) or not all(map(_FROM_VARIABLES.fullmatch, users)):
            fix = "Write https://user:${TOKEN}@..., and name TOKEN under secrets."
            raise UsageError("an address in packages holds a password or token", fix, source)
        if not entry.strip() or not entry.isprintable() or odd_character(entry):
            fix = odd_character(entry) or "Give one requirement or option in each."
            raise UsageError("an entry of packages is not one plain line", fix, source)
        try:
            option, value = split_option(entry)
        except ValueError as error:
            word = re.split(r"[\s=]", entry.strip())[0]
            fix = suggest(word, OPTIONS, f"The options are: {', '.join(OPTIONS)}.")
            if "takes" in str(error):
                fix = 'Give each option with its value as one entry, as in "-r requirements.txt".'
            raise UsageError(str(error), fix, source) from None
        if found := re.search(r"\s(--(?!hash\b)[\w-]+|-\w\s)", value):
            fix = f"Make {found[1].strip()} and its value an entry of their own."
            raise UsageError(f"{option or 'a requirement'} is followed by an option", fix, source)
