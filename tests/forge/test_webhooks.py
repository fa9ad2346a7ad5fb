import hmac
import json
from urllib.parse import urlencode

import msgspec
import pytest
from harness import CORPUS, needs_corpus

from testyard.forge.errors import BadPayload
from testyard.forge.values import BranchPushed, Event, Ignored, PullChange
from testyard.forge.webhooks import is_signed, parse_event

PUSH = {"ref": "refs/heads/a/b", "after": "a" * 40, "repository": {"full_name": "acme/kernels"}}


def example(name):
    return json.loads((CORPUS / "github-webhooks" / f"{name}.json").read_text())


def parse(name, payload):
    event = parse_event(name, json.dumps(payload).encode())
    assert msgspec.json.decode(msgspec.json.encode(event), type=Event) == event
    return event


def sign(body, secret):
    return f"sha256={hmac.new(secret.encode(), body, 'sha256').hexdigest()}"


def test_only_the_signature_of_these_very_bytes_counts():
    good = sign(b"{}", "secret")
    assert is_signed(b"{}", good, "secret")
    assert not is_signed(b"{} ", good, "secret")
    assert not is_signed(b"{}", sign(b"{}", ""), "")
    for bad in (None, "", good[7:], good[:-1], sign(b"{}", "other"), "sha256=\u00e9"):
        assert not is_signed(b"{}", bad, "secret")


def test_a_push_comes_as_json_or_as_a_form():
    pushed = BranchPushed("acme/kernels", "a/b", "a" * 40, "")
    assert parse("push", PUSH) == pushed
    assert parse_event("push", urlencode({"payload": json.dumps(PUSH)}).encode()) == pushed
    assert parse("push", PUSH | {"after": "0" * 40}).sha is None


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"\xff", b'{"a":' * 100_000, json.dumps(PUSH | {"after": "--all"}).encode()],
    ids=["empty", "list", "binary", "deep", "no commit"],
)
def test_a_malformed_body_is_a_bad_payload(body):
    with pytest.raises(BadPayload):
        parse_event("push", body)


def test_an_unknown_event_is_ignored():
    assert parse("star", {"action": "created"}) == Ignored("", "star created")


@needs_corpus
def test_githubs_pull_requests_parse():
    for action, change in [("opened", "opened"), ("synchronize", "pushed"), ("closed", "closed")]:
        payload = example(f"pull_request.{action}")
        event = parse("pull_request", payload)
        pull = event.pull_request
        assert (event.repository, event.change) == ("Codertocat/Hello-World", PullChange(change))
        assert (pull.number, pull.base_ref, pull.is_fork) == (2, "master", False)
        assert pull.head_sha == payload["pull_request"]["head"]["sha"]
        payload["pull_request"]["head"]["repo"] = None  # the fork was deleted
        assert parse("pull_request", payload).pull_request.is_fork


@needs_corpus
@pytest.mark.parametrize("name", ["created", "created.with-installation", "edited"])
def test_githubs_comments_count_when_new_and_on_a_pull_request(name):
    payload = example(f"issue_comment.{name}")
    assert isinstance(parse("issue_comment", payload), Ignored)
    payload["issue"]["pull_request"] = {}
    event = parse("issue_comment", payload)
    if name == "edited":
        assert isinstance(event, Ignored)
    else:
        assert (event.comment.author, event.comment.pull_request) == ("Codertocat", 1)


@needs_corpus
def test_githubs_pushes_count_for_branches_and_not_for_tags():
    assert isinstance(parse("push", example("push")), Ignored)
    assert parse("push", example("push.with-new-branch")).branch == "master"
