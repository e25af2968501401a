"""Whatever a policy or a page does to the browser is a result, and the episode is still scored."""

from dataclasses import replace

import pytest

import rollfarm
from harness import eventually
from harness.browser import IMAGE, middle
from rollfarm import Limits, Task, Verifier

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

GOOD = "data:text/html,<title>good</title>"
CHECK = Verifier("rollfarm-browser eval document.title | grep good", keep_services=True, timeout=10)
TASK = Task("failing", image=IMAGE, verifier=CHECK)
HOSTILE = {
    "loop": "for (;;);",
    "dialogs": "for (;;) alert()",
    "hog": "for (const kept = []; ; ) kept.push(new Uint8Array(1 << 24).fill(1))",
}
KILL = """for p in /proc/[0-9]*; do grep -qa '{}' $p/cmdline && kill -9 ${{p#/proc/}}; done"""


def press(browser, script):
    browser.goto(f'data:text/html,<button onclick="{script}">Go</button>')
    return browser.click(*middle(browser, "button", "Go"))


def scored(episode):
    outcome = episode.verify()
    return outcome.status, outcome.reward


def test_a_bad_action_says_what_is_wrong_with_it(farm, runtime):
    with farm.episode(TASK) as episode:
        browser = episode.browser
        for view, cause in [
            (browser.goto("not a url"), "must start with"),
            (browser.goto("http://"), "invalid URL"),
            (browser.goto("file:///missing"), "ERR_FILE_NOT_FOUND"),
            (browser.goto("http://localhost:8123/"), "ERR_CONNECTION_REFUSED"),
            (browser.click(-1, 1e99), "off the screen"),
            (browser.click(1, 1, button="third"), "no button 'third'"),
            (browser.click(1, 1, count=99), "more than 3"),
            (browser.scroll(1, 1, down=101), "at most 100"),
            (browser.keys(""), "name from 1"),
            (browser.keys("ctrl+nothing"), "no key 'nothing'"),
            (browser.keys("exec true"), "no key 'exec'"),
            (browser.type("a\0"), "no NUL"),
        ]:
            assert cause in view.error
            assert view.screenshot
        assert browser.goto(GOOD).error == ""
        assert scored(episode) == ("scored", 1)


def test_the_screen_alone_runs_no_script_in_the_page_and_reads_no_private_file(farm, runtime):
    secret = {"/secret": rollfarm.File("hidden", mode=0o600)}
    with farm.episode(replace(TASK, files=secret)) as episode:
        browser, cheat = episode.browser, "javascript:void(document.title='good')"
        assert "ERR_ACCESS_DENIED" in browser.goto("file:///secret").error
        assert "must start with" in browser.goto(cheat).error
        for host in "localhost", "0.0.0.0", "sandbox":
            assert "BLOCKED_BY_ADMINISTRATOR" in browser.goto(f"http://{host}:9222/json").error
        browser.keys("ctrl+n")
        eventually(lambda: browser.screenshot().url == "chrome://newtab/")
        browser.type("data:text/html,typed\n")
        eventually(lambda: browser.screenshot().url == "data:text/html,typed")
        browser.keys("ctrl+l")
        browser.type(f"{cheat}\n")
        assert scored(episode) == ("scored", 0)


def test_a_server_that_never_answers_times_out(farm, runtime, site):
    silent = site({})
    with farm.episode(replace(TASK, network=[silent.host])) as episode:
        view = episode.browser.goto(f"{silent.url}/never", timeout=8)
        assert (view.timed_out, view.error) == (True, f"timed out loading {silent.url}/never")
        assert view.screenshot
        episode.browser.goto(GOOD)
        assert scored(episode) == ("scored", 1)


def test_a_load_that_never_ends_holds_up_one_action(farm, runtime, site):
    slow = site({"/": '<a href="/next">Next</a>', "/next": '<img src="/never">'})
    with farm.episode(replace(TASK, network=[slow.host])) as episode:
        episode.browser.goto(slow.url)
        assert episode.browser.click(*middle(episode.browser, "link", "Next"), timeout=8).timed_out
        assert episode.browser.click(1, 1).error == ""


@pytest.mark.usefixtures("browser_image")
@pytest.mark.parametrize("page", HOSTILE)
def test_a_hostile_page_can_be_left_and_earns_no_null_reward(serve, runtime, page):
    # The largest process is killed. With much less memory, that may be the browser and not the hog.
    script, task = HOSTILE[page], replace(TASK, limits=Limits(memory="1GiB"))
    # A shared farm's browsers, started ahead for earlier tests, would use up the outer cap.
    with serve(capped=True).connect(runtime=runtime) as farm:
        with farm.episode(task) as stays:
            assert press(stays.browser, script).screenshot
            assert scored(stays) == ("scored", 0)
        with farm.episode(task) as leaves:
            press(leaves.browser, script)
            assert leaves.browser.goto(GOOD).error == ""
            assert scored(leaves) == ("scored", 1)


def test_a_page_that_asks_before_it_is_left_is_left(farm, runtime):
    with farm.episode(TASK) as episode:
        press(episode.browser, "onbeforeunload = () => true")
        assert episode.browser.goto(GOOD).url == GOOD


def test_a_dead_browser_is_reported_once_and_replaced(farm, runtime):
    with farm.episode(TASK) as episode:
        browser = episode.browser
        for pattern, name in [("[-]-kiosk", "chromium"), ("^Xtigervnc", "Xtigervnc")]:
            episode.shell(KILL.format(pattern))
            error = eventually(lambda: browser.screenshot().error)
            assert error.startswith(f"{name} was killed by signal 9; a new browser")
            assert browser.goto(GOOD).error == ""
        episode.shell(KILL.format("[-]Esm"))
        eventually(lambda: browser.screenshot().url == "about:blank")
        episode.shell("rm /usr/local/bin/rollfarm-browser")
        assert "no browser" in browser.screenshot().error
        assert scored(episode) == ("scored", 0)


def test_a_browser_that_cannot_start_is_the_tasks_error(farm, runtime):
    with pytest.raises(rollfarm.EpisodeEnded) as ended:
        farm.episode(replace(TASK, env={"ROLLFARM_SCREEN": "big"}))
    assert ended.value.outcome.status == "task_error"
    assert "ROLLFARM_SCREEN is 'big'" in ended.value.outcome.error
