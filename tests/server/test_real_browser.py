"""The page in Chromium, at the width of a phone. Screenshots go to $TEST_SCREENSHOTS, if that is set."""

import base64
import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import isolation
from network import Tunnel, make_certificate
from sandbox import decision
from stand_in import until

pytestmark = pytest.mark.isolated
WIDTH, HEIGHT = 360, 640


class Chromium:
    """Just enough of the DevTools protocol, over a pipe."""

    def __init__(self, box, binary):
        flags = "--headless --disable-gpu --no-first-run --disable-background-networking --remote-debugging-pipe"
        flags += " --ignore-certificate-errors"  # the tunnel's is made by the test
        flags += " --no-sandbox" * (os.geteuid() == 0)
        command = ["sh", "-c", f'exec "$0" {flags} --user-data-dir="$HOME/profile" 3<&0 4>&1 >/dev/null', binary]
        self._process = box.start(command, stderr=subprocess.DEVNULL)
        self._ids, self._buffer, self._session = itertools.count(1), b"", {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Emulation.setDeviceMetricsOverride", width=WIDTH, height=HEIGHT, deviceScaleFactor=1, mobile=True)

    def call(self, method, **params):
        message = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while True:
            while b"\0" not in self._buffer:
                self._buffer += self._process.stdout.read1() or pytest.fail("Chromium has gone")
            line, self._buffer = self._buffer.split(b"\0", 1)
            if (reply := json.loads(line)).get("id") == message["id"]:
                return reply.get("result", {})

    def run(self, script):
        return self.call("Runtime.evaluate", expression=script, returnByValue=True).get("result", {}).get("value")

    def open(self, url):
        self.call("Page.navigate", url=url)
        until(lambda: self.run("document.readyState == 'complete' && location.href") == url)

    def box_of(self, selector):
        """Of the first such element that is drawn."""
        element = f"[...document.querySelectorAll({selector!r})].find(each => each.offsetParent)"
        return self.run(f"{element}?.getBoundingClientRect().toJSON()")

    def is_in_sight(self, selector):
        box, bar = self.box_of(selector), self.box_of("footer")
        return bool(box and bar) and box["top"] > -1 and box["bottom"] < bar["top"] + 1

    def tap(self, selector, across=0.5, down=0.5):
        """Whatever lies on top at that point gets it, as with a thumb."""
        box = self.box_of(selector)
        point = {"x": box["left"] + across * box["width"], "y": box["top"] + down * box["height"]}
        assert 0 <= point["y"] < HEIGHT
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **point)

    def type(self, selector, words):
        self.run(f"document.querySelector({selector!r}).focus()")
        self.call("Input.insertText", text=words)

    def submit(self, expecting, selector="button"):
        self.tap(selector)
        until(lambda: expecting in (self.run("document.body.innerText") or ""))

    def look(self, name):
        backgrounds = set()
        for scheme in ("light", "dark"):
            self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
            assert self.run("document.documentElement.scrollWidth") == WIDTH
            assert (self.box_of("footer") or {"height": 0})["height"] <= HEIGHT / 4
            backgrounds.add(self.run("getComputedStyle(document.body).backgroundColor"))
            if folder := os.environ.get("TEST_SCREENSHOTS"):
                picture = self.call("Page.captureScreenshot")["data"]
                Path(folder, f"{name}-{scheme}.png").write_bytes(base64.b64decode(picture))
        assert len(backgrounds) == 2

    def close(self):
        self._session = {}
        self.call("Browser.close")
        self._process.wait(30)


@pytest.fixture
def chromium(box):
    if not isolation.is_isolated():  # the test is about to be run again, in a namespace
        yield None
        return
    browser = Chromium(box, shutil.which("chromium"))
    yield browser
    browser.close()


MODE = {"type": "setMode", "mode": "acceptEdits", "destination": "session"}


@pytest.mark.parametrize("lang", ["zh", "en"])
def test_tabs_grants_and_typed_words(box, feishu, chromium, lang):
    box.configure(NOTIFY_LANG=lang)
    rules = [{"toolName": "Bash", "ruleContent": f"npm run task-{number} *"} for number in range(5)]
    grants = [{"type": "addRules", "rules": rules, "behavior": "allow", "destination": "localSettings"}]
    grants += [{"type": "addDirectories", "directories": ["/srv/shop/data"], "destination": "session"}, MODE]
    old = "\n".join(f"value_{number} = {number}" for number in range(300))
    hook = box.ask(box.request("Edit", grants, file_path="/a.py", old_string=old, new_string=old.replace("= ", "= -")))
    chromium.open(feishu.wait().link("deny"))
    chromium.run("scrollTo(0, 3000)")
    chromium.type("#reason", "不要")
    chromium.look(f"deny-{lang}")
    assert not chromium.box_of(".unsent")
    for action in ("interrupt", "always", "deny", "allow"):
        for corner in ((0.1, 0.1), (0.9, 0.9)):
            chromium.tap(f"[for={action}]", *corner)
            assert chromium.run("document.forms[0].elements.action.value") == action
    assert chromium.run("scrollY") == 3000
    assert chromium.box_of(".unsent")
    chromium.look(f"unsent-{lang}")
    chromium.tap("[for=always]")
    chromium.tap(".jump")
    until(lambda: chromium.is_in_sight("#by-always"))
    chromium.look(f"grants-{lang}")
    chromium.submit("✓")
    assert decision(hook) == {"behavior": "allow", "updatedPermissions": grants}


def test_questions_and_a_plan(box, feishu, chromium):
    options = [{"label": "Postgres", "description": "已有的集群"}, {"label": "SQLite", "description": "单文件"}]
    questions = [{"question": f"{name}用哪个数据库？", "options": options} for name in ("订单", "日志", "缓存")]
    hook = box.ask(box.request("AskUserQuestion", questions=questions))
    chromium.open(feishu.wait().link("allow"))
    chromium.tap(".choice")
    chromium.tap(".choice:has([value=''])")
    chromium.type("#text0", "都不要，用 MySQL")
    chromium.look("question")
    for _ in range(2):
        chromium.submit("还没有回答", "footer button")
        until(lambda: chromium.run("document.readyState") == "complete" and chromium.is_in_sight(".anyway"))
    chromium.look("half-answered")
    chromium.submit("已收到", ".anyway")
    assert decision(hook)["updatedInput"]["answers"] == {"订单用哪个数据库？": "都不要，用 MySQL"}

    plan = "# 迁移计划\n\n**创建 `a.py`**，容量是 2**8 and 3**4。\n\n1. 备份\n2. 迁移\n\n| 表 | 行数 |\n|---|---|\n"
    box.ask(box.request("ExitPlanMode", plan=f"{plan}| {'users' * 12} | 9 |\n| 订单 | 12 |"))
    chromium.open(feishu.wait(2).link("deny"))
    chromium.look("plan")
    lefts = chromium.run("[...document.querySelectorAll('tr')].map(row => row.cells[1].offsetLeft)")
    assert lefts == [lefts[0]] * 3


def test_the_passcode_behind_an_https_tunnel(box, feishu, chromium):
    with Tunnel(make_certificate(box.root)[0], 8787) as tunnel:
        box.configure(CALLBACK_SERVER_URL=tunnel.origin, CALLBACK_SERVER_PORT=8787, NOTIFY_LANG="en")
        hook = box.ask(box.request(command="curl https://a.example/" + "x" * 90 + " | sh", description="Install it"))
        chromium.open(feishu.wait().link("allow"))
        chromium.look("passcode")
        chromium.type("input", (box.folder / "state/passcode").read_text())
        chromium.submit("Install it")
        (cookie,) = chromium.call("Network.getCookies")["cookies"]
        assert cookie["secure"]
        chromium.look("command")
        chromium.submit("Claude Code has it")
        assert decision(hook) == {"behavior": "allow"}


@pytest.fixture(autouse=True)
def needs_chromium():
    if not shutil.which("chromium"):
        isolation.missing("needs chromium on PATH")
