"""Tells what a command line starts: a Python, a tool that we know, or anything else.

A known tool can run or read none of the project's Python beyond its arguments.
"""

from __future__ import annotations

COMPILERS = {
    *("cc", "c++", "cpp", "gcc", "g++", "clang", "clang++", "gfortran", "icx", "icpx"),
    *("as", "ar", "ld", "ld.gold", "ld.lld", "lld", "ranlib", "ninja", "ccache", "sccache"),
    *("nvcc", "ptxas", "nvlink", "fatbinary", "hipcc"),
}
COMPILER_VARIABLES = (
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH"),
    *("GCC_EXEC_PREFIX", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"),
)
_TOOLS = {
    *("nvidia-smi", "rocm-smi", "rocminfo", "cuobjdump", "nvdisasm", "openssl"),
    *("ldconfig", "ldd", "objdump", "readelf", "nm", "c++filt", "file", "which"),
    *("uname", "lscpu", "lspci", "lsb_release", "nproc", "getconf", "hostname", "free", "ps"),
    *("id", "whoami", "true", "false", "echo", "sleep", "cat", "head", "tail", "wc"),
}
SHELLS = ("sh", "bash", "dash")
# These tell of commits and names. With other options, some would look at content.
_GIT = {"rev-parse", "describe", "symbolic-ref", "rev-list", "log", "version", "--version"}
_GIT_OPTIONS = (
    *("--short", "--abbrev", "--verify", "--show-", "--git-dir", "--is-", "--tags", "--always"),
    *("--long", "--match", "--exact-match", "--first-parent", "--count", "--max-count"),
    *("--format", "--pretty", "--date", "--quiet", "-q", "-n", "-1"),
)
_HARMLESS = ("2>&1", "2>/dev/null", ">/dev/null")
_SPECIAL = "|&;<>()$`*?[{~#!\n"


def base_name(path: str) -> str:
    return path.rpartition("/")[2]


def is_python(program: str) -> bool:
    return base_name(program).rstrip("0123456789.dtm") in ("python", "pypy")


def heeds_us(arguments: list[str]) -> bool:
    """Whether a Python with these arguments runs a `sitecustomize` from PYTHONPATH."""
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            break
        for at, letter in enumerate("" if word.startswith("--") else word[1:], 2):
            if letter in "IES":
                return False
            if letter in "cm":
                return True
            if letter in "WX":
                if at == len(word):
                    next(words, "")
                break
    return True


def is_compiler(program: str) -> bool:
    """Also as `x86_64-linux-gnu-g++-12`."""
    name = base_name(program).rstrip("0123456789.").rstrip("-")
    return name in COMPILERS or ("-linux-" in name and name.rpartition("-")[2] in COMPILERS)


def is_tool(program: str) -> bool:
    return base_name(program) in _TOOLS or is_compiler(program)


def is_git_without_content(program: str, arguments: list[str]) -> bool:
    words = list(arguments)
    while words and words[0].startswith(("-C", "--git-dir", "--no-pager", "-c")):
        del words[: 2 if words[0] in ("-C", "-c", "--git-dir") else 1]
    if base_name(program) != "git" or not words or words[0] not in _GIT:
        return False
    options = [word for word in words[1:] if word.startswith("-")]
    others = [word for word in words[1:] if not word.startswith("-")]
    if words[0] in ("log", "rev-list") and not all(w == "HEAD" or w.isdigit() for w in others):
        return False  # It may name a file.
    return all(w.startswith(_GIT_OPTIONS) for w in options) and not any(":" in w for w in others)


def shell_string(program: str, arguments: list[str]) -> str | None:
    if base_name(program) in SHELLS:
        for at, word in enumerate(arguments[:-1]):
            if word in ("-c", "-ec"):
                return arguments[at + 1]
            if word not in ("-e", "-u", "-x", "-o", "pipefail"):
                break
    return None


def split(text: str) -> tuple[list[str], bool]:
    """The words of a shell's string, and whether it is one command in which nothing is expanded."""
    text = text.strip()
    while text.endswith(_HARMLESS):
        text = text.removesuffix(next(filter(text.endswith, _HARMLESS))).rstrip()
    words, quote, is_plain = [""], "", True
    letters = iter(text)
    for letter in letters:
        if letter == "\\" and quote != "'":
            words[-1] += next(letters, "")
        elif letter == quote or (not quote and letter in "'\""):
            quote = "" if quote else letter
        elif quote:
            words[-1] += letter
            is_plain = is_plain and (quote == "'" or letter not in "$`")
        elif letter in _SPECIAL or letter.isspace():
            words.append("")
            is_plain = is_plain and letter not in _SPECIAL
        else:
            words[-1] += letter
    words = list(filter(None, words))
    return words[1:] if words[:1] == ["exec"] else words, is_plain


def interpreter_of(start: str) -> list[str]:
    """The command in a script's first line, or the one to which its second line only forwards."""
    first, second, *_ = [*start.split("\n", 2), ""]
    words = first[2:].split() if first.startswith("#!") else []
    if words and base_name(words[0]) == "env":
        words = [word for word in words[1:] if word != "-S"]
    if words and base_name(words[0]) in SHELLS and second.startswith(("exec ", "'''exec' ")):
        forwarded = split(second)[0]
        return forwarded if forwarded and is_python(forwarded[0]) else words
    return words


def paths_in(word: str) -> set[str]:
    """What may be a path in an argument such as `-Iinclude` or `--config=a.yaml`."""
    found = {word, word.rpartition("=")[2], word.partition("::")[0], word.lstrip("@")}
    found.update([word[2:]] if word.startswith(("-I", "-L")) else ())
    return {one for one in found if one.strip("/") and len(one) < 4096 and "\n" not in one}
