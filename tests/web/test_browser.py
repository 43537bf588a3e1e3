import pytest
from playwright.sync_api import expect, sync_playwright

import callq
from callq import admin

from support.servers import program
from support.waiting import wait_for_state

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium", "chromium-browser", "google-chrome"))
        yield browser
        browser.close()


@pytest.fixture
def page(chromium, sqlite, serve):
    """A tab that has logged in. A script's error, or anything that the policy blocks, fails the test."""
    server, problems = serve(), []
    with chromium.new_context(base_url=server.url) as context:
        page = context.new_page()
        page.on("pageerror", lambda event: problems.append(event))
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message))
        page.clock.install()
        page.goto("/")
        page.get_by_label("Token").fill(server.token)
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name="Overview")).to_be_visible()
        yield page
    assert problems == []


def update(page):
    with page.expect_response(lambda response: response.request.resource_type == "fetch"):
        page.clock.run_for(2000)


def test_a_failed_job_is_found_retried_and_seen_done(project, page):
    mail, other = callq.push_many(
        ({"callback": "jobs.fail_until_open", "args": [name]} for name in ("mailbox", "other")), max_tries=1
    )
    project.worker()
    wait_for_state(other, "failed")
    page.get_by_role("link", name="kept until retried").click()
    page.wait_for_url("**/jobs?state=failed")
    page.keyboard.press("/")
    page.keyboard.type("mailbox\n")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name="jobs.fail_until_open").click()
    expect(page.locator("details pre")).to_contain_text("ConnectionError: mailbox is closed")
    project.open_gate("mailbox")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("#state")).to_have_text("done")
    expect(page.locator("#result")).to_have_text("'mailbox'")
    assert (mail.result(0), other.info().state) == ("mailbox", "failed")


def test_a_queue_is_paused_resumed_and_purged_after_a_question(page):
    callq.push_many(["jobs.noop"] * 3, queue="mail")
    page.reload()
    page.get_by_role("button", name="Pause mail").click()
    expect(page.locator("tbody .badge")).to_have_text("paused")
    assert admin.status().queues[0].paused
    page.get_by_role("button", name="Resume mail").click()
    expect(page.get_by_role("status")).to_contain_text("Resumed")

    page.get_by_role("link", name="Purge mail").press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("Purge 3 jobs?")
    page.clock.run_for(5000)
    expect(page.get_by_role("link", name="Go back")).to_be_focused()
    page.keyboard.press("Escape")
    assert admin.status().queues[0].ready == 3
    page.get_by_role("link", name="Purge mail").click()
    page.get_by_role("button", name="Purge 3 jobs").click()
    expect(page.get_by_role("status")).to_contain_text("Deleted 3 jobs.")


def test_live_updates_leave_typing_focus_and_selection_alone(page):
    first = callq.push("jobs.noop")
    page.goto("/jobs")
    rows, search = page.locator("tbody tr"), page.get_by_role("searchbox")
    search.fill("half a wo")
    callq.push("jobs.echo", priority=2)
    update(page)
    expect(rows).to_have_count(2)
    expect(search).to_be_focused()
    expect(search).to_have_value("half a wo")

    cancel = page.get_by_role("link", name=f"Cancel job {first.id[:8]}")
    cancel.focus()
    callq.push("jobs.boom", priority=1)
    update(page)
    expect(rows.locator("th a")).to_have_text(["jobs.boom", "jobs.echo", "jobs.noop"])
    expect(cancel).to_be_focused()

    page.get_by_text(first.id[:8]).select_text()
    admin.purge()
    page.clock.run_for(10_000)
    assert page.evaluate("getSelection().toString()") == first.id[:8]
    page.evaluate("getSelection().removeAllRanges()")
    expect(rows).to_have_count(0)


def test_no_page_is_wider_than_a_phone(page):
    handle = callq.push({"callback": "jobs." + "long" * 40, "args": ["x" * 500]}, queue="q" * 200)
    page.set_viewport_size({"width": 360, "height": 700})
    for path in "/", "/jobs", f"/jobs/{handle.id}", "/callbacks", "/workers", "/schedules", "/plugins":
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
