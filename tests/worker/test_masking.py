"""What the mask finds, however it is written and wherever the output is cut."""

import base64
import html
import json
import random
import shlex
import subprocess
import time
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from testyard.worker import events as ev
from testyard.worker.masking import NAMES_VARIABLE, Mask

TOKEN = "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"
ODD = 'pä55 w\'rd\\with/"every+thing"=&más'


def fed(secrets, data, size):
    mask = Mask(secrets)
    return b"".join(
        map(mask.feed, [*(data[at : at + size] for at in range(0, len(data), size)), b""])
    )


def test_each_piece_of_eight_is_masked_at_any_place_and_no_shorter_one():
    mask = Mask([TOKEN])
    for at in range(len(TOKEN) - 7):
        for indent in (" " * size for size in (0, 1, 2, 3, 1017, 1021, 1023)):
            assert mask.text(indent + TOKEN[at : at + 8]) == indent + "***"
        assert mask.text(TOKEN[at : at + 7]) == TOKEN[at : at + 7]


def test_the_ends_that_pytest_leaves_of_a_value_are_masked():
    assert Mask([TOKEN]).text("'Bearer hf_QzK...vBnMq' == 'a...b'") == "'Bearer ***' == 'a...b'"


def test_a_short_secret_is_masked_whole_and_a_tiny_one_is_not():
    assert Mask(["s3cr3t", "on", ""]).text("on s3cr3t, s3cr3") == "on ***, s3cr3"


@pytest.mark.parametrize(
    "write",
    [
        repr,
        ascii,
        json.dumps,
        quote,
        quote_plus,
        html.escape,
        shlex.quote,
        lambda text: json.dumps(json.dumps(text)[1:-1]),
        lambda text: repr(repr(text)[1:-1]),
        lambda text: repr(json.dumps(text)[1:-1]),
        lambda text: repr(text.encode()),
        lambda text: text.encode("unicode_escape").decode(),
        lambda text: base64.b64encode(text.encode()).decode(),
        lambda text: base64.urlsafe_b64encode(text.encode()).decode(),
    ],
)
def test_escapes_and_encodings_are_masked(write):
    assert Mask([ODD]).text(write(ODD)).strip("b'\"") == "***"


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
@pytest.mark.parametrize("script", ['exec 2>&1; set -x; : "$T"', 'printf %q "$T"'])
def test_bashs_quoting_is_masked(script, locale):
    env = {"T": ODD, "LC_ALL": locale}
    printed = subprocess.check_output(["bash", "-c", script], env=env, text=True)
    assert Mask([ODD]).text(printed).strip("+ :$'\n") == "***"


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_a_secret_in_basic_authentication_is_masked(user):
    header = base64.b64encode(f"{user}:{TOKEN}\n".encode()).decode()
    before, after = Mask([TOKEN]).text(header).split("***")
    assert len(before) <= 6 and len(after) <= 5


def test_the_indentation_of_a_key_file_is_no_secret():
    mask = Mask([json.dumps({"key": {"id": TOKEN}}, indent=8)])
    assert mask.text(" " * 20 + "}") == " " * 20 + "}"
    assert mask.text(TOKEN) == "***"


def test_public_links_survive_a_secret_that_is_an_address():
    mask = Mask(["https://bot:4f9a71c2e5@ci.example.org/hub"], "https://ci.example.org/runs/")
    assert mask.text("https://ci.example.org/runs/1 bot:4f9a71c2e5") == (
        "https://ci.example.org/runs/1 ***"
    )


PARTS = [TOKEN, TOKEN[:5], TOKEN[5:20], TOKEN[-6:], ODD, ODD[:9], "s3cr3t", "...", "\n", "é", "x"]


@given(st.lists(st.sampled_from(PARTS)), st.integers(1, 60))
def test_chunks_are_masked_as_their_whole_is(parts, size):
    text, secrets = "".join(parts), [TOKEN, ODD, "s3cr3t"]
    assert fed(secrets, text.encode(), size).decode() == Mask(secrets).text(text)


def test_a_secret_that_repeats_without_end_is_not_held_back():
    mask = Mask(["abababababab"])
    assert set(b"".join(mask.feed(b"ab" * 40_000) for _ in range(3))) == set(b"*")


def test_a_long_secret_takes_about_as_long_as_a_short_one():
    key = base64.encodebytes(random.Random(0).randbytes(2400)).decode()
    log = b"".join(b"step %d: loss 0.%d, all is well\n" % (n, n * n) for n in range(100_000))

    def seconds(secret):
        began = time.process_time()
        assert fed([secret], log, 1 << 16) == log
        return time.process_time() - began

    assert seconds(key) < 20 * seconds(TOKEN)


@pytest.mark.parametrize(
    "reason", [ev.UNEXPECTED_PASS, ev.SUBTESTS_SKIPPED, ev.XFAIL_NOT_RUN, "passed in run 12"]
)
def test_the_words_that_a_verdict_rests_on_stay(tmp_path, monkeypatch, reason):
    monkeypatch.setenv(NAMES_VARIABLE, "ONE")
    monkeypatch.setenv("ONE", f'{reason} {{"event":"Finished","test":')
    writer = ev.Writer(tmp_path / "events")
    writer.write(ev.Finished("a.py::a", "passed", reason=reason, detail=f"so {reason}"))
    writer._file.close()
    event = ev.parse((tmp_path / "events").read_bytes())
    assert (event.reason, event.detail) == (reason, "so ***")
