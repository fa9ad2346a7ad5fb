"""Users' text, as real Gitea renders it."""

import random
from html.parser import HTMLParser

import pytest
from harness import wait_for
from services.hosted import OTHER_WRITER, WRITER

from testyard.bot.grammar import parse_comment
from testyard.core.report.text import clip, code_block, inline_code, table_cell

PIECES = [
    *(f"@{WRITER}", "#1", "|", "\\", "\\|", "`", "``", "```", "~~~", "\n", "\n\n", " ", "*", "$"),
    *("<b>", "</code>", "<!--", "&amp;", "[a](b)", "/bot run", "\n/bot kill\n", ":tada:", "x"),
]
_random = random.Random(5)
TEXTS = [f"a{piece}z" for piece in PIECES]
TEXTS += [text for _ in range(300) if (text := "".join(_random.choices(PIECES, k=6))).strip()]


class Page(HTMLParser):
    def __init__(self, gitea, markdown):
        super().__init__()
        self.tags, self.code, self.prose, self._inside = [], [], "", False
        answer = gitea.send("POST", "/markdown", {"Text": markdown, "Mode": "comment"})
        self.feed(answer.raise_for_status().text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        if tag == "code":
            self._inside = True
            self.code.append("")

    def handle_endtag(self, tag):
        self._inside &= tag != "code"

    def handle_data(self, data):
        if self._inside:
            self.code[-1] += data
        else:
            self.prose += data.strip()


def flat(text):
    return text.replace("\n", " ").strip()


def test_bare_text_would_mention_and_render(gitea):
    assert {"a", "b"} <= set(Page(gitea, f"@{WRITER} <b>bold</b>").tags)


def test_inline_code_shows_the_text_and_nothing_else(gitea):
    page = Page(gitea, "\n\n".join(map(inline_code, TEXTS)))
    assert (set(page.tags), page.prose) == ({"p", "code"}, "")
    assert page.code == list(map(flat, TEXTS))


def test_a_cell_stays_in_its_column(gitea):
    rows = "".join(f"| {table_cell(text)} | . |\n" for text in TEXTS)
    page = Page(gitea, f"| | |\n|---|---|\n{rows}")
    assert (page.tags.count("td"), page.prose) == (2 * len(TEXTS), "." * len(TEXTS))
    assert page.code == list(map(flat, TEXTS))


def test_a_block_shows_the_text_and_nothing_else(gitea):
    page = Page(gitea, "\n\n".join(map(code_block, TEXTS)))
    assert page.prose == "" and not {"a", "b"} & set(page.tags)
    assert [code.strip("\n") for code in page.code] == [text.strip("\n") for text in TEXTS]


@pytest.mark.parametrize("make", [inline_code, table_cell, code_block])
def test_no_text_issues_a_command_even_when_clipped(make):
    for text in TEXTS:
        for markdown in (make(text), make(text, 12)):
            assert parse_comment(markdown) is None
            assert not any(line.startswith("/") for line in markdown.splitlines())


def test_control_characters_are_spelt_out_and_long_delimiters_avoided():
    assert inline_code("\x1b[31mred\0\u202e\r\n") == "`red\\x00\\u202e`"
    assert "`" * 20 not in code_block("`" * 500)
    assert inline_code(" \n") == ""


def test_clipping_keeps_both_ends_within_the_limit():
    assert clip("abcdefghijkl", 8) == "abc...kl"
    assert [len(clip("x" * 9, limit)) for limit in range(11)] == [*range(10), 9]


@pytest.mark.parametrize("host", ["gitea"], indirect=True)
def test_nobody_is_notified(hosted, gitea):
    def notified():
        found = gitea.call("GET", f"/repos/{hosted.name}/notifications", user=OTHER_WRITER)
        return [int(one["subject"]["url"].rpartition("/")[2]) for one in found]

    # Gitea finds mentions with another parser than the one that renders them.
    texts = [f"{piece} @{OTHER_WRITER} {piece}" for piece in PIECES]
    rows = "".join(f"| {table_cell(text)} |\n" for text in texts)
    parts = [*map(inline_code, texts), *map(code_block, texts), f"| |\n|---|\n{rows}"]
    quiet, loud = hosted.open_issue(), hosted.open_issue()
    hosted.comment(quiet, "\n\n".join(parts))
    hosted.comment(loud, f"@{OTHER_WRITER}")
    wait_for(lambda: loud in notified())
    assert notified() == [loud]
