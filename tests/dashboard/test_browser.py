"""The dashboard in Chromium. The `page` fixture fails a test on any console error."""

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
SECTIONS = ["Commits", "Tests", "Slowdowns", "Benchmarks", "Costs", "Waivers", "Pools", "Audit"]


def test_from_a_red_run_to_its_log_in_two_clicks_and_markup_stays_text(page, project, serve):
    project.tests(
        f"""
        def test_quiet(): pass
        @pytest.mark.parametrize("name", [{MARKUP!r}])
        def test_kernel(name, record_property):
            record_property(name, 3)
            print("the log says", name)
            assert name == "plain"
        """
    )
    project.commit()
    project.git("switch", "-c", "<b>bold</b>")
    assert project.run().status == 1
    web = serve()
    page.goto(web.url)
    expect(page.get_by_role("link", name="<b>bold</b>")).to_be_visible()
    page.get_by_role("row").filter(has_text="failed").get_by_role("link").first.click()
    expect(page.locator(".failure li")).to_contain_text(f"test_kernel[{MARKUP}]")
    page.get_by_role("link", name="Log", exact=True).click()
    expect(page.locator("mark")).to_contain_text(f"the log says {MARKUP}")
    expect(page.locator("mark")).to_be_in_viewport()

    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    for path in ("runs/1", "runs/1/tests", *map(str.lower, SECTIONS)):
        page.goto(f"{web.url}/{path}")
        assert page.locator("main img, main script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path

    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to the content")).to_be_focused()

    requests = []
    assert project("show", "--html", "out/run.html").status == 1
    page.on("request", lambda request: requests.append(request.url))
    page.goto((project.root / "out/run.html").as_uri())
    expect(page.locator(".failure")).to_contain_text(f"the log says {MARKUP}")
    expect(page.locator(".failure")).to_have_css("border-left-width", "3px")
    assert requests == [page.url]


def test_a_running_run_updates_with_its_log(page, project, serve):
    project.tests(
        """
        def test_first():
            print("loading the weights", flush=True)
            hold("first")
            print("the weights are wrong", flush=True)
            assert False
        def test_second(): hold("second")
        """
    )
    run = project.spawn("run")
    project.held("first")
    page.goto(f"{serve().url}/runs/1")
    page.evaluate("window.isTheSamePage = true")
    expect(page.locator("h1")).to_contain_text("running")
    expect(page.locator("#tails")).to_contain_text("loading the weights")
    project.release("first")
    expect(page.locator("#failures")).to_contain_text("test_first")
    expect(page.locator("#tails")).to_contain_text("the weights are wrong")
    expect(page.locator("#counts")).to_contain_text("1 pending")
    project.release("second")
    expect(page.locator("h1")).to_contain_text("failed")
    expect(page.locator("#counts")).to_contain_text("1 passed")
    assert page.evaluate("window.isTheSamePage") and project.finish(run).status == 1


def test_a_live_page_says_when_it_is_not_up_to_date(page, project, serve):
    project.tests('def test_first(): hold("first")\ndef test_second(): hold("second")')
    run, web = project.spawn("run"), serve()
    project.held("first")
    page.goto(f"{web.url}/runs/1")
    page.locator("#counts").select_text()
    project.release("first")
    expect(page.locator("#stale")).to_contain_text("until you clear it")
    expect(page.locator("#stages")).to_contain_text("test_second")
    page.evaluate("getSelection().empty()")
    expect(page.locator("#counts")).to_contain_text("1 passed")
    expect(page.locator("#stale")).to_be_hidden()

    web.close()
    expect(page.locator("#stale")).to_contain_text("The server does not answer")
    page.goto("about:blank")
    page.said[:] = [one for one in page.said if "net::ERR" not in str(one)]
    project.release("second")
    assert project.finish(run).status == 0


def test_a_log_opens_at_the_tests_end_and_a_phone_shows_ids_and_stages_whole(page, project, serve):
    project.tests(
        """
        @pytest.mark.parametrize("name", ["a  b"])
        def test_loud(name):
            print(*range(40_000), "the last words", sep="\\n")
            assert False
        """
    )
    project.run()
    web = serve()
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{web.url}/runs/1")
    assert "test_loud[a  b]" in page.locator(".command code").inner_text()
    page.get_by_role("link", name="Log", exact=True).click()
    assert 0 < page.evaluate("document.getElementById('end').getBoundingClientRect().top") < 700
    page.goto(f"{web.url}/runs/1/tests")
    assert "test_loud[a  b]\ntests" in page.locator("td.grow").inner_text()
