"""cof report and cof ui, in a real browser."""

import contextlib
import http.client
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from support.commands import COF, COF_SWEEP, SCRIPT, cof, refused, run, write_json
from support.records import Loop
from support.written import write_segment

from cofcallbacks import CofMem
from cofcallbacks.analysis import series

HOSTILE = "</script><b>"


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, complaints = browser.new_page(), []
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on(
            "request", lambda asked: asked.url.startswith(("file:", "http://127.0.0.1")) or complaints.append(asked)
        )
        yield page
        browser.close()
    assert complaints == []


@contextlib.contextmanager
def serving():
    with subprocess.Popen([COF, "ui", "cof", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield urlsplit(server.stdout.readline().strip()), server.pid
        finally:
            server.terminate()


@pytest.fixture
def served():
    """A run that is still going, and the address and process of its page."""
    loop = Loop(settings={"model": "Private"}).steps(10, forward=0.05)
    with serving() as (address, pid):
        yield loop, address, pid
    loop.finish()


def get(address, path, host="localhost"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", address.port)) as connection:
        connection.request("GET", path, headers={"Host": host})
        answer = connection.getresponse()
        return answer.status, answer.read().decode()


def test_a_runs_report_draws_its_panels_and_shows_names_as_text(page):
    loop = Loop(CofMem(), record="<b>run", settings={"model": HOSTILE, HOSTILE: HOSTILE})
    loop.steps(30, data=0.05, forward=0.05)
    energy = {"step": 1, "device": HOSTILE, "kind": "gpu", "method": "counter", "shared": False, "duration_s": 1.0}
    for second in range(3):
        loop.recording.record.writer.add("energy", energy | {"start_s": second, "energy_j": 300.0})
    loop.recording.record.writer.add("ops", {"name": HOSTILE, "calls": 1, "self_cpu_s": 1.0})
    loop.finish(RuntimeError(HOSTILE))
    cof("report", "<b>run", "-o", "report.html")

    page.goto(Path("report.html").absolute().as_uri())
    assert page.locator("h2").all_inner_texts() == [
        *("Failed on rank 0, at step 30, in other", "Findings", "Where the wall time went", "Phases over steps"),
        *("Memory", "Power", "Operators, by self time", "Settings", "Environment", "Not measured"),
    ]
    expect(page.locator(".chart .plot-container")).to_have_count(3)
    expect(page.locator(".finding")).to_contain_text("2.00×")  # noqa: RUF001
    expect(page.locator("h1")).to_contain_text("<b>run")
    assert HOSTILE in page.locator(".legendtext").all_text_contents()
    assert page.get_by_role("cell", name=HOSTILE).count() == 4
    assert page.locator("b").count() == 0


def test_the_users_phases_are_drawn_each_in_its_own_colour_and_named_as_text(page):
    names = [HOSTILE, "a & 'b' \"c\"", "generation"]
    write_segment(ranks=2, phases=names, row=lambda step: {f"{name}_s": 0.1 for name in names})
    cof("report", "cof")
    page.goto(Path("report.html").absolute().as_uri())
    expect(page.locator(".chart .plot-container")).to_have_count(2)
    shown = ["forward", "backward", "generation", *names[:2]]
    assert page.locator(".legendtext").all_text_contents() == [*shown, "slowest step", *shown]
    parts = page.locator(".bar span").evaluate_all("all => all.map(part => [part.title, part.style.background])")
    assert ([name for name, _ in parts], len({colour for _, colour in parts})) == (shown, 5)
    assert page.locator("b").count() == 0


def test_a_sweeps_report_has_the_ranking_and_the_pareto_plot(page):
    Path("job.py").write_text(f"""
import sys
sys.path.insert(0, {str(Path(SCRIPT[1]).parents[1])!r})
from cofcallbacks import CofMem
from support.records import Loop
from support.written import write_segment
Loop(CofMem()).steps(10, forward=len(sys.argv[1]) / 100).recording.close()
""")
    run(COF_SWEEP, write_json("grid.json", {"program": "job.py", "parameters": {HOSTILE: [HOSTILE, "a"]}}))
    cof("report", "cof_sweeps/grid")
    page.goto(Path("report.html").absolute().as_uri())
    assert page.locator("td:nth-child(2)").all_inner_texts() == ["a", HOSTILE]
    expect(page.locator(".chart .point")).to_have_count(2)
    assert f"{HOSTILE}={HOSTILE}" in page.locator(".textpoint").all_text_contents()
    assert page.locator("b").count() == 0


def test_the_served_page_follows_a_run(served, page):
    loop, address, _ = served
    page.goto(address.geturl())
    expect(page.locator("header")).to_contain_text("running")
    loop.steps(15, forward=0.05).finish()
    expect(page.locator("header")).to_contain_text("25 steps", timeout=60_000)
    expect(page.locator(".chart .plot-container")).to_have_count(1)
    assert page.context.cookies() == []
    page.close()


def test_without_its_token_the_server_shows_nothing(served):
    _, address, _ = served
    with serving() as (other, _):
        wrong = ["", "token=", "token=%C3%A9%FF", address.query[:-1], other.query]
    for path in ("/", "/panels"):
        for query in wrong:
            status, text = get(address, f"{path}?{query}")
            assert (status, text) == (403, "Open the whole address that cof ui printed. Each start has a new token.")
        status, text = get(address, f"{path}?{address.query}")
        assert (status, "Private" in text) == (200, True)


def test_a_page_whose_token_is_out_of_date_says_so(served, page):
    _, address, _ = served
    page = page.context.browser.new_page()  # Chromium logs the refusal as an error.
    page.goto(address.geturl())
    page.evaluate("history.replaceState(null, '', '?token=old')")
    expect(page.locator("main")).to_contain_text("Each start has a new token", timeout=60_000)


def test_the_server_gives_only_the_panels_and_only_under_its_own_name(served):
    _, address, pid = served

    def status(path, host):
        return get(address, f"{path}?{address.query}", host)[0]

    assert [status("/", host) for host in ("localhost:9000", "other.test", "127.0.0.1.other.test")] == [200, 403, 403]
    assert [status(path, "localhost") for path in ("/segment-1/manifest.json", "/../cof")] == [404, 404]
    assert {each.laddr.ip for each in psutil.Process(pid).net_connections()} == {"127.0.0.1"}
    assert "Choose another with --port" in refused(COF, "ui", "cof", "--port", address.port)


def test_thinning_keeps_a_spike():
    loop = Loop().steps(4321, forward=0.01).steps(1, forward=3.0).steps(2000, forward=0.01)
    thinned = series.phases_over_steps(loop.finish().rows)
    assert len(thinned) <= series.POINTS_MOST
    assert thinned.nlargest(1, "step_s")[["slowest_step", "step_s"]].to_numpy().tolist() == [[4322, 3.0]]
