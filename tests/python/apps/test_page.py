"""Tests `python -m tiffin.engine`, and the web page in headless Chromium."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

import tiffin
from clusters import free_port
from faulty_engine import FaultyEngine
from processes import eventually, running
from services import SAMPLES, Service, engine_process

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


class Page:
    def __init__(self, browser):
        self.browser = browser

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.browser.execute_script(script, selector)

    def shows(self, selector, expected):
        return eventually(lambda: expected in self.find(selector).text)

    def await_titles(self, titles):
        assert eventually(lambda: self.texts("#documents .title") == titles), self.texts("#problem")

    def ask(self):
        self.find("#ask").click()
        assert eventually(self.find("#ask").is_enabled)


@pytest.fixture(scope="module")
def page():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or "chromium"
    for flag in (
        "--headless",
        "--no-sandbox",  # Chromium's sandbox does not run as root.
        "--disable-dev-shm-usage",
        "--window-size=1280,900",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    driver = shutil.which("chromedriver")
    assert driver, "run `scripts/install-system-packages chromium chromium-driver`"
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield Page(browser)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.timeout(900)  # The first run downloads the model.
def test_one_command_serves_a_page_that_answers(page, folder):
    (scratch := folder / "scratch").mkdir()
    flags = ("--http", "127.0.0.1:0", "--memory", "256MiB")
    environment = {**os.environ, "TMPDIR": str(scratch), "XDG_DATA_HOME": str(folder)}
    with engine_process(*flags, env=environment, start_new_session=True) as command:
        url, port = re.search(r"(http://127\.0\.0\.1:(\d+)/)", command.ready).groups()
        page.browser.get(re.search(r"\S+#token=\S+", command.ready)[0])
        assert page.shows("#health", "SmolLM2")
        assert page.browser.current_url == url

        page.find("#add-samples").click()
        ferry, lighthouse, bakery, birds = [sample["title"] for sample in SAMPLES["documents"]]
        page.await_titles([ferry, lighthouse, bakery, birds])
        page.find("#documents li:nth-child(1) input").click()
        page.find("#documents li:nth-child(3) .up").click()
        page.await_titles([lighthouse, birds, bakery, ferry])
        page.find("#max-tokens").clear()
        page.find("#max-tokens").send_keys("16")
        page.find("[value=fast]").click()
        page.ask()

        assert page.texts("#cached .reuse .title") == [lighthouse, birds, bakery]
        assert all(re.fullmatch(r"(\d+) / \1", text) for text in page.texts("#cached .reuse small"))
        assert page.find("#cached .mode").text == "fast"
        assert page.find("#cached .answer").text
        assert "Biscuit" in page.find("#uncached .answer").text
        assert page.find("#uncached .reused").text.startswith("0 / ")
        assert all(re.fullmatch(r"[\d.]+ m?s", text) for text in page.texts(".ttft"))
        assert "The first token came" in page.find("#comparison").text
        loaded = "return performance.getEntriesByType('resource').map(entry => entry.name)"
        assert all(name.startswith(url) for name in page.browser.execute_script(loaded))
        assert page.browser.get_log("browser") == []

        os.killpg(command.pid, signal.SIGINT)  # As Ctrl-C does.
        assert command.wait(30) == 0
    assert not is_listening(int(port))
    assert list(scratch.glob("tiffin-*/*")) == list(scratch.glob("tiffin-engine*")) == []
    with Service(folder, "--disk", folder / "tiffin/documents", "--disk-size", "2GiB") as service:
        assert len(service.documents()) == 4


def test_the_command_leaves_no_node_behind_and_shows_the_nodes_errors(folder):
    port = free_port()
    command = [sys.executable, "-m", "tiffin.engine", "--memory", "8MiB"]
    command += ["--model", folder, "--http", f"127.0.0.1:{port}"]
    options = {"env": {**os.environ, "TMPDIR": str(folder), "XDG_DATA_HOME": str(folder)}}
    options["text"] = True
    refused = subprocess.run([*command, "--disk", folder], capture_output=True, **options)
    assert refused.returncode == 1
    assert "--disk-size" in refused.stderr

    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as killed:
        assert "Loading" in killed.stdout.readline()
        assert is_listening(port)
        killed.kill()
    assert eventually(lambda: not is_listening(port))


def test_the_page_escapes_markup_and_shows_failures(page, folder):
    (folder / "token").write_text("secret")
    (folder / "wide.txt").write_bytes("from Windows\r\n".encode("utf-16"))
    (folder / "picture.png").write_bytes(b"\x89PNG\0")
    port = free_port()
    flags = ("--engine", f"127.0.0.1:{port}", "--http-token-file", folder / "token")
    with Service(folder, *flags) as service:
        with FaultyEngine(port, service.address) as engine:
            page.browser.get(f"http://127.0.0.1:{service.port}/")
            assert page.shows("#sign-in", "access token")
            page.find("#token").send_keys("secret\n")
            assert page.shows("#health", "one")
            page.browser.execute_script("sessionStorage.clear()")
            page.browser.get("about:blank")
            page.browser.get(f"http://127.0.0.1:{service.port}/#token=secret")
            assert page.shows("#health", "one")
            assert "secret" not in page.browser.current_url

            page.find("#title").send_keys(MARKUP)
            page.find("#text").send_keys(MARKUP)
            page.find("#add-text").click()
            page.await_titles([MARKUP])
            page.find("#files").send_keys(f"{folder}/picture.png\n{folder}/wide.txt")
            page.await_titles([MARKUP, "wide.txt"])
            assert page.shows("#problem", "picture.png: the file is not text")

            page.find("#task").send_keys("Count.")
            engine.unpaused.clear()
            page.find("#ask").click()
            assert page.shows("#cached .answer", "0")  # Before the answer has ended.
            page.find("#stop").click()
            assert page.shows("#cached .problem", "Stopped")
            engine.failure = (500, MARKUP.encode())
            page.ask()
            assert MARKUP in page.find("#cached .problem").text
            assert page.texts("main img, main b b") == []

        page.ask()
        assert "cannot reach the engine" in page.find("#cached .problem").text
        page.find("#documents .delete").click()
        page.browser.switch_to.alert.accept()
        page.await_titles(["wide.txt"])
        assert page.shows("#remains", f"“{MARKUP}” is deleted. The engine's own cache")
    page.browser.get("about:blank")
    page.browser.get_log("browser")


def test_the_live_view_follows_a_node_with_no_engine(page, folder):
    with Service(folder) as service, tiffin.connect(service.address) as store:
        page.browser.get(f"http://127.0.0.1:{service.port}/")
        assert page.shows("#live .nodes", "alone")
        assert eventually(lambda: page.find("#volatile").get_dom_attribute("hidden") is None)
        assert eventually(lambda: page.texts("#live + main"))  # The live view has moved to the top.
        namespace = store.namespace(MARKUP)
        namespace.put("key", bytes(1 << 20))
        with running(lambda: namespace.get_many(["key", "key", "key", "absent"])):
            assert page.shows(".hit-ratio b", "75.")
            assert page.shows(".read b", "iB/s")
        assert page.shows(".hit-ratio small", "75.0% of keys")
        assert page.shows(".tiers", "1 MiB of 64 MiB")
        assert page.texts(".namespaces td")[:3] == [MARKUP, "1", "1 MiB"]
        assert page.find(".read path").get_dom_attribute("d").startswith("M")
        assert page.browser.get_log("browser") == []
    assert page.shows("#live .state", "not responding")
    page.browser.get("about:blank")
    page.browser.get_log("browser")
