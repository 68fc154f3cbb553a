"""The console in Chromium, over a real server and keeper."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from pendra_vllm.admin import control
from pendra_vllm.ipc import protocol as p

from ..support.borrower import BLOCK, Borrower, keys_of
from ..support.host import eventually
from ..support.server import prompt

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextlib.contextmanager
def console(host, port=0, **variables):
    """Yields the address that it prints."""
    command = [host.programs / "pendra-vllm", "console", "--port", str(port)]
    with subprocess.Popen(command, env=host.env | variables, stdout=subprocess.PIPE) as process:
        try:
            yield process.stdout.readline().split()[-1].decode()
        finally:
            process.kill()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1160, "height": 900}) as context:
        context.set_default_timeout(15_000)
        expect.set_options(15_000)
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog.message))
        page.on("request", lambda r: r.url.startswith("http://127.0.0.1") or problems.append(r.url))
        yield page
        assert problems == []


@pytest.fixture(scope="module")
def url(server):
    with console(server.host) as url:
        yield url


@pytest.fixture(scope="module")
def shared_url(shared_host):
    with console(shared_host) as url:
        yield url


@pytest.fixture
def engine(shared_host, shared_url, page):
    """A stand-in on an empty keeper, which the page shows."""
    shared_host.home.settings_file.write_text("disk_cap = 4GB")
    if not control.reload(shared_host.home):
        shared_host.start_keeper()
    control.call(shared_host.home, p.Clear(), p.Cleared)
    with Borrower(shared_host, "an-organisation/" + "long" * 20) as engine:
        report(engine, 1)
        page.goto(shared_url)
        expect(page.locator("#ram input")).to_be_enabled()
        yield engine


def report(engine, reused, divergences=()):
    figures = p.TierStatus(2**30, 2**32, reused, 1_234_567, 123_456, 100.0)
    tiers = dict.fromkeys(("gpu", "ram", "disk"), figures)
    engine.connection.notify(
        p.Report(0, tiers, "standard", None, None, p.Footprint(), 0, list(divergences))
    )
    engine.connection.call(p.GetStatus(), p.Status)


def save(host, engine):
    engine.store(keys_of("saved", 4))
    eventually(lambda: host.settle() and host.files())


def look_again(page):
    """As on a return to the tab, which spares the wait for the next update."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def cells(page, tier):
    return page.locator("#tiers tr", has_text=tier).locator("td")


def apply(page, key, value):
    page.fill(f"#{key} input", value)
    page.click(f"#{key} button")


def test_reasons_requests_the_inventory_and_the_advice(shared_host, shared_url, engine, page):
    shared_host.home.settings_file.write_text(f"disk_cap = 64MB\nram = {64 * BLOCK}B")
    control.reload(shared_host.home)
    engine.store(keys_of("held", 4), salt="a tenant")
    missed = {"new": 100, "evicted": 300}
    tiers = dict.fromkeys(("gpu", "ram", "disk"), p.TierStatus(0, 0, 200, 1, 1))
    report = p.Report(0, tiers, "standard", None, None, p.Footprint(), port=8123)
    report.missed_tokens, name = missed, "<img src=x>" + "long" * 25
    engine.connection.notify(report)
    for number in range(300):
        engine.use(keys_of(("turn", number % 12), 8), private=True, reused=0)
    engine.connection.notify(p.NoteServed([p.Served(name, 1e9, 1424, {"ram": 1024}, missed)]))
    expect(page.locator("#reasons h3").first).to_contain_text("evicted")
    expect(page.locator("#engines")).to_contain_text("port 8123")
    expect(page.locator("#requests tbody td").last).to_have_text("300 evicted, 100 new")
    expect(page.locator("#requests tbody th")).to_contain_text(name)
    expect(page.locator("#inventory tbody tr").first).to_contain_text("1 MiB")
    expect(page.locator("#advice-ram .bar")).to_contain_text(["half", "now", "twice", "four"])
    bars = [bar.bounding_box()["width"] for bar in page.locator("#advice-ram rect.disk").all()]
    assert bars[0] < bars[-1]
    page.set_viewport_size({"width": 390, "height": 800})
    sections = "[document.documentElement, ...document.querySelectorAll('section')]"
    assert page.evaluate(f"{sections}.every((x) => x.scrollWidth <= x.clientWidth)")
    anyones = httpx.get(shared_url.split("#")[0] + "live", trust_env=False).text
    assert "evicted" in anyones and "img src" not in anyones and "Tenant</th>" not in anyones


def test_the_figures_are_live_and_names_stay_text(server, url, page):
    host, tokens = server.host, prompt("console")
    page.goto(url)
    page.fill("#ram input", "half typed")
    for stamp in (9, 11):
        server.complete(prompt(stamp, stamp) + tokens)
    server.complete(tokens)
    host.restart_keeper()
    for _ in ("disk", "ram"):
        server.reset_pool()
        server.complete(tokens)
    for tier, name in (("gpu", "GPU pool"), ("ram", "RAM"), ("disk", "Disk")):
        expect(cells(page, name).first).to_have_text(f"{server.reused()[tier]:,.0f}")
    expect(cells(page, "Disk").nth(2)).to_have_text("3.7 GiB")
    expect(cells(page, "RAM").last).to_have_text(re.compile(r"\d s$"))
    expect(page.locator("#divergences tbody tr").first).to_contain_text("1,030")
    expect(page.locator("#engines")).to_contain_text("<img src=x onerror=alert(1)>")
    expect(page.locator("main img")).to_have_count(0)
    expect(page.locator("#ram input")).to_have_value("half typed")
    expect(page.locator(".summary")).to_contain_text("Figures count since 20")
    expect(page.locator(".meter h3")).to_contain_text(
        ["GPU memory", "System memory", "Model files"]
    )
    expect(page.locator(".meter rect.ram, .meter rect.disk")).to_have_count(2)
    colours = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.add(page.evaluate("getComputedStyle(document.documentElement).backgroundColor"))
    assert len(colours) == 2
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_settings_apply_and_a_deletion_is_asked_about_first(server, url, page):
    host = server.host
    server.complete(prompt("to delete"))
    host.settle()
    page.goto(url)
    apply(page, "ram", "50")
    expect(page.locator("#said")).to_contain_text("RAM cache takes auto, off, a share")
    apply(page, "ram", "1.5 gib")
    expect(cells(page, "RAM").nth(2)).to_have_text("1.5 GiB")
    apply(page, "disk_cap", "1MB")
    expect(page.locator("#confirm")).to_contain_text("on disk, in")
    page.keyboard.press("Escape")
    expect(page.locator("#disk_cap input")).to_have_value("4GB")
    page.click("#mode button[value=memory]")
    page.click("#confirm >> text=Cancel")
    expect(page.locator("#said")).to_have_text("Nothing was changed.")
    assert (host.home.read_file(), bool(host.files())) == ({"disk_cap": "4GB", "ram": "1.5GiB"}, 1)

    page.click("#mode button[value=memory]")
    page.click("#confirm >> text=Delete and apply")
    eventually(lambda: page.wait_for_timeout(50) or not host.files())
    page.click("#mode >> text=Memory + NVMe")
    expect(page.locator("#mode [aria-pressed=true]")).to_have_text("Memory + NVMe")
    apply(page, "disk_cap", "0")
    expect(page.locator("#disk_cap input")).to_have_value("auto")
    page.click("#density >> text=Compact (fp8)")
    expect(page.locator("#density .notice")).to_contain_text("a restart of this engine is due")
    host.run("config", "set", "disk_cap", "4GB")


def test_changes_need_the_token_and_another_site_cannot_make_them(server, url, page):
    address, token = url.split("#token=")
    change, bearer = {"key": "ram", "value": "3GiB"}, {"Authorization": f"Bearer {token}"}
    with httpx.Client(base_url=address, trust_env=False) as http:
        for headers, code in (
            ({}, 401),
            ({"Authorization": "Bearer é".encode()}, 401),
            (bearer | {"Origin": "http://127.0.0.1:1"}, 403),
            (bearer | {"Host": "rebound.example"}, 403),
        ):
            assert http.post("/settings", json=change, headers=headers).status_code == code
        other_key = {"key": "cache_dir", "value": "/tmp"}
        assert http.post("/settings", json=other_key, headers=bearer).status_code == 422
        assert http.post("/settings", content="x" * 10**4, headers=bearer).status_code == 413
        assert http.get("/live", headers={"Host": "rebound.example"}).status_code == 403
        assert token not in http.get("/").text
        assert "frame-ancestors 'none'" in http.get("/").headers["content-security-policy"]
    assert server.host.home.read_file().get("ram") != "3GiB"
    page.goto(address)
    expect(page.locator("#token")).to_contain_text("Read only")
    expect(page.locator(".control :is(button, input):enabled")).to_have_count(0)
    apply(page, "token", token[:-1])
    expect(page.locator("#token")).to_contain_text("That token is wrong")
    page.fill("#token input", token)
    page.keyboard.press("Enter")
    apply(page, "ram", "3GiB")
    expect(page.locator("#said")).to_have_text("RAM cache is set to 3GiB.")


def test_without_a_keeper_it_shows_dashes_locks_and_a_drive_of_its_own(host, page):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert os.stat(folder).st_dev != os.stat(host.folder).st_dev
        with console(host, PENDRA_KV_RAM="30%", PENDRA_KV_CACHE_DIR=folder) as url:
            page.goto(url)
            expect(cells(page, "RAM")).to_have_text(["-"] * 5)
            expect(page.locator("#ram input")).to_be_disabled()
            expect(page.locator("#ram")).to_contain_text("Held by PENDRA_KV_RAM")
            expect(page.locator(".meter", has_text="Cache drive")).to_contain_text(folder)
            host.home.settings_file.write_text("privat = all")
            expect(page.locator("main")).to_contain_text("Did you mean private?")
            expect(cells(page, "Disk")).to_have_text(["-"] * 5)
            host.home.settings_file.write_text("")
            expect(page.locator("#disk_cap input")).to_be_enabled()
            page.locator("#density").scroll_into_view_if_needed()
    expect(page.locator("#offline")).to_contain_text("These figures are old")
    expect(page.locator("h1")).not_to_be_in_viewport()
    expect(page.locator("#offline")).to_be_in_viewport(ratio=1)
    with console(host, httpx.URL(url).port):
        expect(page.locator("#token")).to_contain_text("from another run of the console")
        expect(page.locator("#offline")).to_be_hidden()
        expect(page.locator("#disk_cap input")).to_be_disabled()


@pytest.mark.parametrize("unified", [False, True])
def test_a_gpus_memory_is_broken_out_and_unified_memory_has_two_rows(host, page, unified):
    """No GPU is needed to send a real keeper a GPU engine's report."""
    host.start_keeper()
    tiers = {tier: p.TierStatus(reused_tokens=100, lookups=2, hits=1) for tier in ("ram", "disk")}
    tiers["gpu"] = p.TierStatus(2**30, 2**32, reused_tokens=20, lookups=3, hits=1)
    footprint = p.Footprint({"one": 80 * 2**30}, 16 * 2**30, "/dev/shm", unified)
    with Borrower(host) as engine, console(host) as url:
        engine.connection.notify(p.Report(0, tiers, "standard", None, None, footprint))
        page.goto(url)
        names = ["Memory", "Disk"] if unified else ["GPU pool", "RAM", "Disk"]
        expect(page.locator("#tiers tbody th")).to_have_text(names)
        expect(cells(page, names[0]).first).to_have_text("120" if unified else "20")
        first = ["Unified memory"] if unified else ["GPU memory 80 GiB", "System memory"]
        expect(page.locator(".meter h3")).to_contain_text([*first, "Model files", "Cache drive"])


def test_no_cell_is_off_screen_and_a_narrow_row_names_its_cells(engine, page):
    report(engine, 12_345_678_901, [p.Diverged(1e9, 14, 11, 2000, "a", "b")])
    look_again(page)
    expect(page.locator("#divergences")).to_be_visible()
    outside = """cells => cells.filter(cell => cell.getBoundingClientRect().right
        > cell.closest("section").getBoundingClientRect().right).map(cell => cell.textContent)"""
    for width in (1160, 820, 760, 600, 320, 390):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.locator("th, td").evaluate_all(outside) == [], width
        assert page.evaluate("document.documentElement.scrollWidth") == width
    label = "cell => getComputedStyle(cell, '::before').content"
    assert cells(page, "RAM").nth(2).evaluate(label) == '"Limit"'


def test_an_update_keeps_focus_selection_and_scrolling(shared_host, engine, page):
    page.set_viewport_size({"width": 390, "height": 700})
    page.evaluate("getSelection().selectAllChildren(document.querySelector('#engines small'))")
    assert "pid" in (selected := page.evaluate("getSelection().toString()"))
    report(engine, 2)
    look_again(page)
    expect(page.locator("#engines td").first).to_have_text(re.compile("^2 "))
    assert page.evaluate("getSelection().toString()") == selected

    (button := page.locator("#density button[value=compact]")).focus()
    top = button.bounding_box()["y"]
    page.keyboard.press("Enter")
    expect(button).to_have_attribute("aria-pressed", "true")
    report(engine, 3, [p.Diverged(1e9, 14, 11, 2000, "a", "b")])  # A table appears above it.
    shared_host.home.write_setting("ram", "2GiB")
    look_again(page)
    expect(page.locator("#divergences")).to_be_attached()
    expect(page.locator("#ram input")).to_have_value("2GiB")
    expect(button).to_be_focused()
    assert button.bounding_box()["y"] == pytest.approx(top, abs=1)


def test_any_markup_is_patched_in_place(engine, page):
    patch = """async versions => {
        const { patchChildren } = await import("./static/patch.js");
        const parse = (innerHTML) => Object.assign(document.createElement("div"), { innerHTML });
        const shown = parse(versions[0]), kept = shown.querySelector("#b rect");
        return versions.map((html) => (patchChildren(shown, parse(html)),
            shown.isEqualNode(parse(html)) && shown.contains(kept)));
    }"""
    chart = '<svg id="b" viewBox="0 0 {0} 9"><rect width="{0}"/>{1}</svg>'.format
    versions = [
        f"{chart(1, '')} <p>one</p>",
        f'<p>two</p> <table id="a"></table> {chart(2, "<text>&lt;b></text>")}<p id="c"></p>',
        f'text <p id="d"></p>{chart(3, "<path/>")}<table id="a"></table>',
        chart(4, ""),
    ]
    assert page.evaluate(patch, versions) == [True] * len(versions)


def test_a_dialog_names_a_real_loss_and_a_double_click_cannot_accept_it(shared_host, engine, page):
    page.click("#mode button[value=off]")  # Nothing is held, so nothing is asked.
    expect(page.locator("#said")).to_have_text("KV cache is set to Off.")
    page.click("#mode >> text=Memory + NVMe")
    expect(page.locator("#said")).to_have_text("KV cache is set to Memory + NVMe.")
    save(shared_host, engine)
    # A second tap, at the moment that it opens.
    page.locator("#confirm").evaluate(
        """dialog => new MutationObserver(() => dialog.querySelector(".danger").click())
            .observe(dialog, { attributeFilter: ["open"] })"""
    )
    page.dblclick("#mode button[value=memory]")
    expect(page.locator("#confirm h2")).to_have_text("Set KV cache to Memory?")
    expect(yes := page.locator("#confirm .danger")).to_be_enabled()
    yes.hover()
    page.mouse.down(click_count=2)  # The second half of a slow double click.
    page.mouse.up(click_count=2)
    page.click("#confirm >> text=Cancel")
    expect(page.locator("#said")).to_have_text("Nothing was changed.")
    assert shared_host.home.read_file()["mode"] == "memory+nvme" and shared_host.files()


def test_a_control_shows_what_is_in_effect_and_why(engine, page):
    page.fill("#ram input", "50")
    expect(page.locator("#ram .unapplied")).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.locator("#said")).to_have_text(re.compile("^RAM cache takes .* not '50'"))
    expect(page.locator("#ram input")).to_have_value("auto")
    expect(page.locator("#ram .unapplied")).to_be_hidden()
    apply(page, "ram", "100%")
    expect(page.locator("#ram .limit")).to_contain_text("less while other programs need")
    limit, said = page.evaluate(  # At one moment, since free memory moves.
        """["#tiers tr:has(.ram) [data-label=Limit]", "#ram .limit"]
            .map(selector => document.querySelector(selector).textContent)"""
    )
    assert said.startswith(f"Now {limit} of ")
    page.click("#mode button[value=memory]")
    expect(page.locator("#disk_cap .limit")).to_have_text("Now 0 B, since KV cache is Memory.")
    page.click("#mode button[value=off]")
    expect(page.locator("#ram .limit")).to_have_text("Now 0 B, since KV cache is Off.")


def test_a_bad_line_in_the_file_leaves_the_figures_up(shared_host, shared_url, engine, page):
    shared_host.home.settings_file.write_text("disk_cap = lots")
    page.reload()
    expect(page.locator("#file-problem")).to_contain_text("disk_cap = 'lots'")
    expect(cells(page, "Disk").nth(2)).to_have_text("3.7 GiB")
    expect(page.locator("#mode [aria-pressed=true]")).to_have_count(0)
    # Its loss can't be told, so it could delete copies unasked.
    address, token = shared_url.split("#token=")
    change, bearer = {"key": "disk_cap", "value": "1MB"}, {"Authorization": f"Bearer {token}"}
    assert page.request.post(f"{address}settings", data=change, headers=bearer).status == 400
    assert shared_host.home.settings_file.read_text() == "disk_cap = lots"


def test_a_stopped_keeper_gives_the_command_a_cap_still_deletes_and_a_restart_is_told(
    shared_host, engine, page
):
    save(shared_host, engine)
    expect(page.locator("#start")).to_have_count(0)
    control.stop(shared_host.home)
    command = f"PENDRA_VLLM_HOME={shared_host.home.path} vllm serve MODEL --kv-connector pendra"
    expect(page.locator("main > :first-child")).to_contain_text(command)
    apply(page, "disk_cap", "100KB")
    page.click("#confirm >> text=Delete and apply")
    expect(page.locator("#said")).to_have_text("Disk cap is set to 100KB.")
    assert not shared_host.files()
    expect(page.locator("#restarted")).to_be_hidden()
    shared_host.start_keeper()
    look_again(page)
    expect(page.locator("#restarted")).to_contain_text("The keeper restarted at 20")
    expect(page.locator("#restarted")).to_be_in_viewport()
    page.click("#restarted >> text=Dismiss")
    expect(page.locator("#restarted")).to_be_hidden()
