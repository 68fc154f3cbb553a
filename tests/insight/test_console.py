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

from pendra_vllm.ipc import protocol as p

from ..support.borrower import Borrower
from ..support.host import eventually
from ..support.server import prompt

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextlib.contextmanager
def console(host, **variables):
    """Yields the address that it prints."""
    command = [host.programs / "pendra-vllm", "console", "--port", "0"]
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


def cells(page, tier):
    return page.locator("#tiers tr", has_text=tier).locator("td")


def apply(page, key, value):
    page.fill(f"#{key} input", value)
    page.click(f"#{key} button")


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
    expect(cells(page, "Disk").nth(2)).to_have_text("4 GB")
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
    expect(page.locator("#said")).to_contain_text("ram takes auto, off, a share")
    apply(page, "ram", "1.5 gib")
    expect(cells(page, "RAM").nth(2)).to_have_text("1.5 GiB")
    apply(page, "disk_cap", "1MB")
    expect(page.locator("#confirm")).to_contain_text("on disk, in")
    page.keyboard.press("Escape")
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
    apply(page, "ram", "3GiB")
    page.fill("#token input", token)
    page.keyboard.press("Enter")
    expect(page.locator("#said")).to_have_text("ram = 3GiB.")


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
            host.home.settings_file.write_text("")
            expect(page.locator("#tiers")).to_be_visible()
    expect(page.locator("#offline")).to_be_visible()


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
