"""Who may read the dashboard."""

import os
import socket

import httpx
import pytest
from services.dashboard import words
from services.yard import FAIL, Pull, files

from testyard.bot.config import READ_TOKEN, DashboardConfig
from testyard.core.model.errors import UsageError
from testyard.dashboard.access import Access, decide
from testyard.dashboard.app import VIEWS

PATHS = [*(path.format(number=1) for path in VIEWS), "/nowhere"]


def test_beyond_loopback_it_needs_a_token_or_the_word_public(monkeypatch):
    assert decide("127.0.0.1", DashboardConfig()) == decide("::1", None) == Access("local")
    assert decide("0.0.0.0", None) == Access("off")  # a bot that asks for no dashboard still starts
    assert decide("0.0.0.0", DashboardConfig(public=True)) == Access("public")
    for host, url in (("0.0.0.0", None), ("::", None), ("127.0.0.1", "https://ci.example.org")):
        with pytest.raises(UsageError, match="anyone could read"):
            decide(host, DashboardConfig(url))
    monkeypatch.setenv("EMPTY", " ")
    with pytest.raises(UsageError, match="not set: EMPTY"):
        decide("127.0.0.1", DashboardConfig(token_env="EMPTY"))
    monkeypatch.setenv(READ_TOKEN, "word\n")
    assert decide("0.0.0.0", DashboardConfig()) == Access("token", "word")
    assert READ_TOKEN not in os.environ
    monkeypatch.setenv(READ_TOKEN, "word")
    with pytest.raises(UsageError, match="public, yet has a read token"):
        decide("0.0.0.0", DashboardConfig(public=True))


def test_every_address_is_guarded(serve):
    guarded, off = serve(Access("token", "wörd")).http, serve(Access("off")).http
    assert {guarded.get(path).status_code for path in PATHS} == {401}
    assert {off.get(path).status_code for path in PATHS} == {403}
    for wrong in ("Bearer word", "Bearer", "Basic !", "Basic dXNlcjo="):
        assert guarded.get("/", headers={"Authorization": wrong}).status_code == 401
    assert guarded.get("/", headers={"Authorization": "Bearer wörd".encode()}).is_success
    assert guarded.get("/metrics", auth=("anyone", "wörd")).is_success


def test_without_a_token_it_answers_no_proxy_and_no_other_name(serve):
    web = serve()
    for headers in ({"Host": "ci.example.org"}, {"X-Forwarded-For": "192.0.2.1"}, {"Via": "1.1 p"}):
        assert web.http.get("/", headers=headers).status_code == 403
    assert web.http.get("/", headers={"Host": "localhost:9000"}).is_success  # as through ssh -L
    with socket.create_connection(("127.0.0.1", web.http.base_url.port)) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
        assert b" 403 " in connection.recv(100)


def test_serve_needs_no_config(project):
    server = project.spawn("serve", "--listen", "127.0.0.1:0", env=os.environ | {READ_TOKEN: "a"})
    url = server.stderr.readline().partition("listening on ")[2].strip()
    with httpx.Client(base_url=url, verify=False, trust_env=False, timeout=60) as http:
        assert http.get("/healthz").text == "ok\n" and http.get("/").status_code == 401
        assert "No run yet" in http.get("/", auth=("", "a")).text
        assert http.post("/webhook", auth=("", "a")).status_code == 404


@pytest.mark.parametrize("host", ["github"], indirect=True)
def test_the_bot_links_to_its_dashboard(yard, host):
    waived = {"waives.txt": "test_a.py::test_old SKIP (hangs)\n"}
    hosted = host(files(config='[tests]\nwaivers = "waives.txt"') | waived)
    table = '[dashboard]\nurl = "https://ci.example.org/gpu/"\n'
    assert "anyone could read every log" in yard.configure(hosted, top=table, hooks=False).refusal()
    yard.env["READERS"] = "word"
    yard.configure(hosted, top=table + 'token_env = "READERS"').start()
    pull = Pull(hosted, {"unit.sh": FAIL})
    assert "(https://ci.example.org/gpu/runs/1)" in pull.ask("/bot run", "Run 1 failed")
    pull.gate("failure")
    assert {one.url for one in hosted.statuses(pull.head)} == {"https://ci.example.org/gpu/runs/1"}
    pull.say('/bot skip --comment "<b>known</b> on main"')
    pull.gate("success")

    def text(path):
        return words(yard.http.get(path, auth=("", "word")).raise_for_status().text)

    assert yard.http.get("/runs/1").status_code == 401
    assert f"#{pull.number} into main · {pull.head[:8]} · by alice" in text(f"/?pull={pull.number}")
    assert "new in this change" in text("/runs/1") and "the kernel is wrong" in text("/runs/1")
    assert "<b>known</b> on main" in text("/audit") and "Run 1 failed" not in text("/audit")
    assert "Run 1 failed" in text("/audit?show=all")
    assert "not tried test_a.py::test_old hangs · waives.txt:1 new" in text("/waivers")
