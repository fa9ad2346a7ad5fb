import pytest

from testyard.core.engine.affected.outline import outline_of

SOURCE = """
class A:
    if True:
        def f(self, n=1):
            def inner():
                return 2
            return 3
async def g():
    "Four."
    return 5
"""


def differences(old, new, python=(3, 11)):
    before, after = (
        outline_of(text.encode(), python) for text in (SOURCE, SOURCE.replace(old, new))
    )
    if after is None:
        return None
    found = {name for name in before.bodies if after.bodies.get(name) != before.bodies[name]}
    return found | {
        part for part in ("rest", "docstrings") if getattr(before, part) != getattr(after, part)
    }


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("return 3", "return (  # Why.\r\n3)", set()),
        ("\nclass", "\ufeff\nclass", set()),
        ("return 2", "return 0", {"A.f"}),
        ("return 2", "yield 2", {"A.f"}),
        ("return 3", "yield 3", {"A.f", "rest"}),
        ("n=1", "n=True", {"rest"}),
        ("    if True", "    'New.'\n    if True", {"docstrings"}),
        ("Four", "Five", {"g", "docstrings"}),
        ("return 5", "return '\\d'", {"g", "rest"}),  # which -W error makes an error at import
        ("return 5", "nonlocal n", None),
        ("return 5", "\0", None),
    ],
)
def test_what_an_edit_changes(old, new, expected):
    assert differences(old, new) == expected


def test_syntax_that_the_tests_python_lacks_cannot_be_compared():
    edit = "return 5", "match 5:\n        case _: pass"
    assert differences(*edit, python=(3, 9)) is None
    assert differences(*edit, python=(3, 10)) == {"g"}
