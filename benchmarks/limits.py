"""Input past each limit, given to the real command under a cap on memory and processor time."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

MEMORY, SECONDS = 512 << 20, 20
LISTED = '[tests]\nlists = ["l.*"]\n[[stage]]\nname = "a"\nlist = "l"\n'
PLAN, IMPORT = ("plan",), ("import", "junit", "r.xml", "--stage", "tests")


def listed(name, text):
    return PLAN, {"testyard.toml": LISTED, name: text}


def config(text):
    return PLAN, {"testyard.toml": text}


def junit(text):
    return IMPORT, {"r.xml": text}


def doubling(first, again):
    return first + "".join(again.format(n + 1, n) for n in range(60))


def cases():
    """What it is, the command and its files, and what the refusal must say."""
    yield "a list of 100 MiB", listed("l.txt", "a" * (100 << 20)), "larger than 64 MiB"
    yield "a file without end", (("plan", "--site", "/dev/zero"), {}), "larger than 64 MiB"
    yield "30 million lines", listed("l.txt", "a\n" * 30_000_000), "2,000,000 lines"
    yield "an id of 50 MB", listed("l.txt", "a.py::t[" + "x" * 50_000_000), "16,384 characters"
    yield "30 million YAML values", listed("l.yml", f"l: [{'a,' * 30_000_000}]"), "2,000,000 values"
    yield "YAML a million deep", listed("l.yml", "l: " + "[" * 1_000_000), "nesting depth"
    bomb = doubling("a0: &a0 [x]\n", "a{0}: &a{0} [*a{1}, *a{1}]\n")
    yield "YAML aliases of aliases", listed("l.yml", bomb), "counting those of aliases"
    long = f"l:\n- tests:\n  - &a {'x' * 16_000}\n" + "  - *a\n" * 100_000
    yield "a long line, aliased", listed("l.yml", long), "counting those of aliases"
    yield "TOML of 60 MiB", config("a = [" + "1," * (30 << 20) + "]"), "larger than 4 MiB"
    yield "TOML a million deep", config("a = " + "[" * 1_000_000), "nested too deeply"
    yield "a key of a million parts", config("a." * 1_000_000 + "a = 1"), "100 parts"
    yield "a number of a million digits", config("a = " + "9" * 1_000_000), "too many digits"
    chain = "".join(f'[template.t{n}]\nextends = "t{n + 1}"\n' for n in range(10_000))
    stage = '[[stage]]\nname = "a"\nextends = "t0"\n'
    yield "10,000 templates in a chain", config(chain + stage), "100 deep"
    stages = "".join(f'[[stage]]\nname = "s{n}"\nshards = 10000\n' for n in range(10_000))
    yield "100 million shards", config(stages), "100,000 shards"
    serving = ("perf", "plan", "c.yaml")
    yield "a serving config's aliases", (serving, {"c.yaml": bomb}), "those of aliases"
    yield "a serving config of 60 MiB", (serving, {"c.yaml": "a: " + "x" * (60 << 20)}), "1 MiB"
    deep = (PLAN, {".test_durations": "[" * 1_000_000})
    yield "durations a million deep", deep, "too deep"
    entities = doubling('<!DOCTYPE a [<!ENTITY e0 "x">', '<!ENTITY e{0} "&e{1};&e{1};">')
    yield "XML entities of entities", junit(f"{entities}]><testsuite>&e60;</testsuite>"), "entit"
    yield "XML a million deep", junit("<testsuite>" * 1_000_000), "64"


def cap():
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))


def answer(arguments, files):
    with tempfile.TemporaryDirectory(prefix="testyard-bench-") as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        command = [sys.executable, "-m", "testyard", *arguments]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=folder, preexec_fn=cap, **quiet) as child:
            said = child.stderr.read()
            _, status, usage = os.wait4(child.pid, 0)
    return os.waitstatus_to_exitcode(status), said, usage.ru_utime + usage.ru_stime


def main():
    print(f"Under a cap of {MEMORY >> 20} MiB of address space and {SECONDS} processor seconds")
    is_sound = True
    for name, given, told in cases():
        status, said, seconds = answer(*given)
        is_refused = status == 2 and told in said
        is_sound &= is_refused
        print(f"{name:32} {seconds:5.1f} s  {'refused' if is_refused else (status, said[-300:])}")
    return is_sound


if __name__ == "__main__":
    sys.exit(0 if main() else "some input was not refused as it should be")
