"""The dashboard of the `project`, served by a thread on loopback, and a real browser."""

import html
import os
import re
import shutil
import threading
from urllib.parse import urldefrag, urljoin

import httpx
import pytest
import uvicorn
from harness import missing, wait_for

from testyard.cli.context import CommandContext
from testyard.dashboard import server
from testyard.dashboard.access import Access
from testyard.dashboard.app import application
from testyard.dashboard.server import local_sources

LOCAL = Access("local")


def words(markup):
    """The text of a page, as a reader sees it."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def links(answer):
    found = re.findall(r'(?:href|src)="([^"#][^"]*)"', answer.text)
    return [urldefrag(urljoin(str(answer.url), html.unescape(one))).url for one in found]


class DashboardServer:
    def __init__(self, access):
        bench = CommandContext()
        self.database = bench.database
        self.sources = local_sources(bench.starter)
        app = application(self.sources, access)
        listener = server.bind("127.0.0.1:0")
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.http = httpx.Client(base_url=self.url, verify=False, trust_env=False, timeout=60)
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        self._thread = threading.Thread(target=self._server.run, args=([listener],))
        self._thread.start()
        wait_for(lambda: self._server.started)

    def get(self, path, /, **params):
        return self.http.get(path, params=params or None)

    def text(self, path, /, **params):
        answer = self.get(path, **params)
        assert answer.status_code == 200, words(answer.text)
        return words(answer.text)

    def crawl(self):
        """One answer for each page and set of parameters' names. Every link must lead somewhere."""
        waiting, answers = [f"{self.url}/"], {}
        for url in waiting:
            assert url.startswith(self.url)
            kind = re.sub(r"=[^&]*|\d+", "", url)
            if kind not in answers:
                answers[kind] = answer = self.http.get(url)
                assert answer.status_code == 200, url
                waiting += links(answer) if "html" in answer.headers["content-type"] else ()
        return list(answers.values())

    def close(self):
        self.http.close()
        self._server.should_exit = True
        self._thread.join()
        self.database.close()


@pytest.fixture
def serve(project):
    started = []

    def start(access=LOCAL):
        started.append(DashboardServer(access))
        return started[-1]

    yield start
    for web in started:
        web.close()


@pytest.fixture
def page():
    """A tab of Chromium. Anything on its console, and any dialog, fails the test."""
    if not (program := shutil.which("chromium")):
        missing("Chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    said = []
    with sync_playwright() as playwright:
        # The project's fixture ends every process that carries its trace.
        env = {name: value for name, value in os.environ.items() if name != "TRACE"}
        tab = playwright.chromium.launch(executable_path=program, env=env).new_page()
        tab.set_default_timeout(60_000)
        tab.on("console", lambda message: said.append(message.text))
        tab.on("pageerror", said.append)
        tab.on("dialog", lambda dialog: (said.append(dialog.message), dialog.dismiss()))
        tab.said = said
        yield tab
    assert said == []
