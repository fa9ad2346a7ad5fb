import pytest

from testyard.core.model.errors import UsageError
from testyard.forge.api import App, Token
from testyard.forge.values import Address


@pytest.mark.parametrize(
    ("kind", "url", "api"),
    [
        ("github", "https://github.com/", "https://api.github.com"),
        ("github", "https://acme.ghe.com", "https://api.acme.ghe.com"),
        ("github", "https://git.example.org:8443", "https://git.example.org:8443/api/v3"),
        ("gitea", "https://example.org/gitea/", "https://example.org/gitea/api/v1"),
    ],
)
def test_the_api_is_found_from_the_front_page(kind, url, api):
    assert Address(kind, url, "acme/kernels").api_url == api


@pytest.mark.parametrize(
    "make",
    [
        lambda: Address("gitea", "https://bot:hunter2@example.org", "acme/kernels"),
        lambda: Address("gitea", "example.org", "acme/kernels"),
        lambda: Address("gitea", "https://example.org", "kernels"),
        lambda: Address("gitea", "https://example.org", "acme/.."),
        lambda: Token("hunter2\n"),
        lambda: Token(""),
        lambda: App("1", "hunter2"),
    ],
)
def test_a_bad_setting_is_refused_without_showing_a_secret(make):
    with pytest.raises(UsageError) as caught:
        make()
    assert caught.value.fix and "hunter2" not in str(caught.value)


def test_a_token_does_not_print():
    assert "hunter2" not in f"{Token('hunter2')} {[Token('hunter2')]}"
