"""The check at start-up: can these credentials do all that the bot will ask of them?"""

from collections.abc import Callable, Iterator

from msgspec import Struct

from testyard.forge import wire
from testyard.forge.api import Api
from testyard.forge.credentials import Installation
from testyard.forge.errors import Refused

_APP_NEEDS = (
    ("contents", "Contents", "read"),
    ("pull_requests", "Pull requests", "write"),
    ("statuses", "Commit statuses", "write"),
)
_TOKEN_NEEDS = {
    "gitea": "The token needs the scopes write:repository, write:issue and read:user.",
    "github": "A classic token needs the scope repo. A fine-grained one needs Contents (read), "
    "Pull requests (write) and Commit statuses (write).",
}


class Problem(Struct, frozen=True):
    message: str
    fix: str

    def __str__(self) -> str:
        return f"{self.message}\n{self.fix}"


def find_problems(api: Api) -> Iterator[Problem]:
    name, app = api.address.name, api.identity if isinstance(api.identity, Installation) else None
    try:
        login = api.login()
    except Refused as error:
        yield Problem(f"the credentials for {name} do not work: {error}", _login_fix(api, error))
        return
    try:
        repository = api.get(api.repo, wire.Repository)
    except Refused as error:
        fix = "install the App on it." if app else f"give {login} access to it."
        needs = "" if app else f" {_TOKEN_NEEDS[api.address.kind]}"
        yield Problem(f"{login} cannot see {name}: {error}", f"Check the name, and {fix}{needs}")
        return
    if repository.archived:
        yield Problem(f"{name} is archived", "Unarchive it, or take it out of the config.")
    elif app:
        yield from _of_app(app, name)
    else:
        yield from _of_account(api, login, repository.permissions or wire.Access())


def _login_fix(api: Api, error: Refused) -> str:
    if error.status not in (401, 403):
        return f"Check that {api.address.url} is the front page of a {api.address.kind} forge."
    if isinstance(api.identity, Installation):
        return "Check the App's id, its private key and this machine's clock."
    expired = "Make a new token: this one is wrong or has expired. " if error.status == 401 else ""
    return expired + _TOKEN_NEEDS[api.address.kind]


def _of_app(app: Installation, name: str) -> Iterator[Problem]:
    granted = app.grant().permissions
    for key, title, level in _APP_NEEDS:
        if granted.get(key) not in (level, "write"):
            yield Problem(
                f"the App lacks the permission {title} ({level}) on {name}",
                "Add it in the App's settings, then accept the change for the installation.",
            )


def _of_account(api: Api, login: str, access: wire.Access) -> Iterator[Problem]:
    name, repo = api.address.name, api.repo
    if api.address.kind == "gitea" and not access.admin:
        fix = "Make it one: Gitea tells only administrators what other users may do."
        yield Problem(f"{login} is no administrator of {name}", fix)
        return
    if not access.push:
        yield Problem(f"{login} cannot write to {name}", "Give it the Write role.")
        return
    # A token may allow less than its account does, and only trying shows that. Forges check
    # access before they read a body, and these bodies and targets are void, so nothing is written.
    attempts: dict[str, Callable[[], object]] = {
        "read branches": lambda: api.get(f"{repo}/branches", object),
        "read pull requests": lambda: api.get(f"{repo}/pulls", object),
        "set statuses": lambda: api.write("POST", f"{repo}/statuses/{'0' * 40}", [], object),
        "write comments": lambda: api.write("POST", f"{repo}/issues/0/comments", [], object),
    }
    for action, attempt in attempts.items():
        try:
            attempt()
        except Refused as error:
            if error.status == 403:
                message = f"the token of {login} cannot {action} in {name}"
                yield Problem(message, _TOKEN_NEEDS[api.address.kind])
