from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from testyard.core.config.entries import _parse, _parse_in_full, parse_line
from testyard.core.model.errors import MalformedLine, Source, UsageError

HERE = Source("list.txt", 7)


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("a.py::t  # why", {"id": "a.py::t", "args": ()}),
        ("a.py::t#why", {"id": "a.py::t"}),
        ("a.py::t[c#1 it's (x SKIP]", {"id": "a.py::t[c#1 it's (x SKIP]", "skip": None}),
        ("a.py::t[m[0] -k]\tSKIP", {"id": "a.py::t[m[0] -k]", "skip": "", "args": ()}),
        ("a.py::t SKIP (http://x/1#c (it's old)) # c", {"skip": "http://x/1#c (it's old)"}),
        ("a.py::t[str-[] SKIP ([x])", {"id": "a.py::t[str-[]", "skip": "[x]"}),
        ("a.py::t[a] b] # c]", {"id": "a.py::t[a] b]"}),
        ("a.py::t[x] b.py::t[y]", {"args": ("a.py::t[x]", "b.py::t[y]")}),
        ("a.py::t SKIP(tight)", {"skip": "tight"}),
        ("a.py::t SKIP (bug, until 2027-01-31)", {"until": date(2027, 1, 31)}),
        ("a.py::t TIMEOUT (90), ISOLATION", {"timeout": 5400, "isolate": True}),
        ("a.py::t SKIP (x) , XFAIL  , ISOLATION", {"skip": "x", "xfail": "", "isolate": True}),
        ("a.py::t , ISOLATION", {"id": "a.py::t", "isolate": True}),
        ("a.py::t,ISOLATION", {"id": "a.py::t", "isolate": True}),
        ("a.py::t ISOLATION XFAIL (x) UNSTABLE", {"isolate": True, "xfail": "x", "unstable": ""}),
        ("a.py::test_SKIP", {"id": "a.py::test_SKIP", "skip": None}),
        ("full:sm90/d/a.py::t[x/y] SKIP", {"platform": "sm90", "id": "d/a.py::t[x/y]"}),
        ("./tests/unit/", {"paths": ("tests/unit",)}),
        ("my tests/test_é.py::t", {"paths": ("my tests/test_é.py::t",), "args": ()}),
        ("u/a.py u/b.py", {"args": ("u/a.py", "u/b.py"), "paths": ("u/a.py", "u/b.py")}),
        (
            'u/x  -k "not SKIP #1" u/y --ignore=u/x/z TIMEOUT (1)',
            {
                "id": 'u/x  -k "not SKIP #1" u/y --ignore=u/x/z',
                "args": ("u/x", "-k", "not SKIP #1", "u/y", "--ignore=u/x/z"),
                "paths": ("u/x", "u/y"),
            },
        ),
        ("${x}.py::t[<% y %>]", {"id": "${x}.py::t[<% y %>]"}),
    ],
)
def test_a_line_is_read(line, fields):
    entry = parse_line(line, HERE)
    assert {name: getattr(entry, name) for name in fields} == fields


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("a.py::t SKIP (open", "( is not closed"),
        ("a.py::t SKIP because", "Put a reason in parentheses"),
        ("a.py::t skip (x)", "'skip' follows the id"),
        ("a.py::t SKIPP", "Did you mean 'SKIP'"),
        ("a.py::t TIMEOUT", "number of minutes"),
        ("a.py::t TIMEOUT (0)", "number of minutes"),
        ("a.py::t TIMEOUT (90s)", "number of minutes"),
        ("a.py::t SKIP (until 31/01/2027)", "2027-01-31"),
        ("a.py::t[x", "[ is not closed"),
        ('u -k "x', '" is not closed'),
        ("u -k \u201cx\u201d", "straight quotes"),
        ("full:H100 a.py", "full:PLATFORM/"),
        ("SKIP (x)", "names no test"),
        ("a.py::t\u200b", "U+200B"),
    ],
)
def test_a_malformed_line_is_reported_with_its_number(line, told):
    with pytest.raises(UsageError) as error:
        parse_line(line, HERE)
    assert str(error.value).startswith("list.txt:7: ")
    assert told in str(error.value)


pieces = [*" \t,#[]()\"'\\/", "-k", "a.py", "::", "full:", "SKIP", "TIMEOUT", "1", "ISOLATION"]


@given(st.lists(st.sampled_from(pieces) | st.text(max_size=2)).map("".join))
def test_any_line_is_read_or_refused(line):
    try:
        entry = parse_line(line, HERE)
    except UsageError as error:
        assert error.source == HERE
    else:
        assert entry is None or entry.id in line


@given(
    st.sampled_from(["a.py", "x/y-z/a.py", "a.py::T::t", "a.py::t[n=1-b.c]", "x/../a.py", "a.pyx"]),
    st.lists(st.sampled_from([*" []()#,:-\u200b", " SKIP", " TIMEOUT (9)", "x.py"]), max_size=4),
)
def test_the_quick_way_for_plain_lines_reads_them_as_the_whole_grammar_does(start, rest):
    def read(parse):
        try:
            return parse((start + "".join(rest)).strip(), HERE)
        except MalformedLine as error:
            return error.message, error.fix, error.is_unclosed

    assert read(_parse) == read(_parse_in_full)
