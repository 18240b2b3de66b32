"""The page that the buttons open."""

import json
import os
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from email.message import Message
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest

import callback_server as server
from browser import Browser, press
from events import RULE
from sandbox import decision
from stand_in import free_port, until
from transcripts import append, started


@pytest.fixture
def hook(box, feishu):
    return box.ask(box.request(command="make"))


@pytest.fixture
def card(feishu, hook):
    return feishu.wait()


def connect(card):
    return socket.create_connection(("127.0.0.1", urlsplit(card.link("allow")).port), timeout=30)


def test_get_never_decides(box, card, hook):
    for link in card.buttons.values():
        page = Browser().open(link + "&confirm=1")
        assert page.status == 200
        assert page.find("button")[0]["type"] == "submit"
    assert "1 waiting" in box.server("status").stdout
    press(card, "deny")
    assert decision(hook)["behavior"] == "deny"


def test_the_button_that_grants_more_stands_below_what_it_grants(box, feishu):
    box.ask(box.request(suggestions=[RULE], command="npm install x"))
    source = Browser().open(feishu.wait().link("always")).source
    assert source.rindex("Bash(npm install *)") < source.index('<button type="submit" class="always">')


def test_a_post_from_someone_who_only_saw_the_link_does_not_decide(box, card):
    assert Browser().open(card.link("allow"), {"key": "猜"}).status == 403
    assert "1 waiting" in box.server("status").stdout


def test_the_first_answer_wins(card, hook):
    pages = [Browser().open(card.link(action)) for action in ("allow", "deny") * 5]
    with ThreadPoolExecutor(10) as pool:
        replies = list(pool.map(lambda page: page.submit(), pages))
    winner = decision(hook)["behavior"]
    label = {"allow": "批准运行", "deny": "拒绝运行"}[winner]
    for action, reply in zip(("allow", "deny") * 5, replies):
        if action == winner:  # a double tap is the same success
            assert f"✓ {label}" in reply.text
        else:
            assert reply.status == 410
            assert f"已有人先从飞书作答：{label}" in reply.text


def test_the_success_page_shows_what_was_sent_and_can_be_reloaded(card, hook):
    feedback = "改" * 2500
    page = Browser().open(card.link("allow"))
    assert "maxlength" not in page.source
    done = page.submit(action="deny", reason=feedback)
    assert decision(hook) == {"behavior": "deny", "message": feedback}
    for shown in (done, Browser().open(done.url)):
        assert "✓ 拒绝运行" in shown.text
        assert feedback in shown.text
    assert "没有生效" in page.submit(action="deny", reason="other words").text


def test_an_ending_is_still_told_after_the_server_would_have_left(box, feishu):
    box.tune(LINGER_SECONDS=0, REGISTER_SECONDS=0.1)
    hook = box.ask(box.request(command="make"))
    card = feishu.wait()
    append(box.transcript, started("call", "Bash", command="make"))
    assert decision(hook) is None
    time.sleep(1)
    assert "已在终端里处理" in Browser().open(card.link("allow")).text


def test_a_plan_is_formatted_and_a_preview_keeps_its_columns(box, feishu):
    box.ask(box.request("ExitPlanMode", plan="# 步骤\u3000<b>\n- **run** `a<b`\n\n| a |\n|---|\n```sh\nls\n```"))
    page = Browser().open(feishu.wait().link("allow"))
    assert "<h2>步骤\u3000&lt;b&gt;</h2>" in page.source
    assert "- <strong>run</strong> <code>a&lt;b</code>" in page.source
    assert "<table><tr><th>a</th></tr></table>" in page.source
    box.ask(box.request("AskUserQuestion", questions=[{"question": "Q", "options": [{"preview": "+--+"}]}]))
    assert Browser().open(feishu.wait(2).link("allow")).find("pre") == [{"class": "columns"}]


@pytest.mark.parametrize(
    ("markdown", "shown"),
    [
        ("**Create `a.py`**", "<strong>Create <code>a.py</code></strong>"),
        ("先**备份**再迁移", "先<strong>备份</strong>再迁移"),
        ("`**a**` and ``a`b``", "<code>**a**</code> and <code>a`b</code>"),
        ("2**8 and 3**4", None),
        ("rm src/**/a and **/b, f(**x), g(**y)", None),
        ("a | b\n--|--\n`x|y` | **z** | more", "<td><code>x|y</code></td><td><strong>z</strong></td><td>more</td>"),
    ],
)
def test_no_character_of_a_plan_changes_its_meaning(markdown, shown):
    assert (shown or markdown) in server.plan_html(markdown)


def test_half_a_form_is_sent_only_by_a_control_of_its_own(box, feishu):
    questions = [{"question": f"Q{n}?", "options": [{"label": "A"}]} for n in range(3)]
    hook = box.ask(box.request("AskUserQuestion", questions=questions))
    page = Browser().open(feishu.wait().link("allow"))
    assert "第 2 题，共 3 题" in page.text
    assert "直接发送" not in page.text
    for _ in range(2):
        warned = page.submit(q0="0")
        assert "还没有回答：Q1?; Q2?" in warned.text
    assert "直接发送" in warned.text
    warned.submit(anyway="1")
    assert decision(hook)["updatedInput"]["answers"] == {"Q0?": "A"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGHUP])
def test_an_open_page_outlives_a_server_that_is_killed(box, card, hook, number):
    page = Browser().open(card.link("allow"))
    box.settle()
    os.kill(old := box.status()["pid"], number)
    until(lambda: box.status().get("pid", old) != old and box.status()["pages"])
    assert "✓" in page.submit().text
    assert decision(hook) == {"behavior": "allow"}


def test_an_outcome_outlives_the_server(box, card, hook):
    done = press(card, "deny", reason="not with API_KEY=Zq8xZq8x12")
    decision(hook)
    box.kill()
    box.fire(box.turn("Done."))
    assert "not with API_KEY=***" in Browser().open(done.url).text
    assert "拒绝运行" in Browser().open(card.link("allow")).text
    assert box.files_holding("Zq8xZq8x12") == box.files_holding(card.link("allow")[-32:]) == []


@pytest.mark.parametrize(("hours", "is_told"), [(23.9, True), (24.1, False)])
def test_a_link_tells_its_outcome_for_a_day(box, card, hook, hours, is_told):
    press(card, "deny")
    decision(hook)
    until(lambda: not box.outbox)
    box.kill()
    (path,) = box.folder.glob("state/verdicts/[!.]*")
    path.write_text(json.dumps({**json.loads(path.read_bytes()), "at": time.time() - hours * 3600}))
    box.fire(box.turn("Done."))
    assert ("拒绝运行" in Browser().open(card.link("allow")).text) == is_told


def test_a_chat_requests_token_opens_no_page(box, feishu, app, card):
    by_app = {f"CLAUDE_NOTIFY_{name}": value for name, value in app.settings.items()}
    hook = box.ask(box.request(command="in the chat"), by_app)
    token = app.action(app.wait(), "批准运行")["value"]["id"]
    link = card.link("allow")
    assert Browser().open(link[:-32] + token).status == 404
    assert app.click(app.wait(), {"value": {"id": link[-32:], "action": "allow"}})["type"] == "error"
    assert hook.poll() is None


def test_an_unknown_token_learns_nothing(card):
    page = Browser().open(card.link("allow")[:-1] + "x")
    assert page.status == 404
    assert "make" not in page.text


def test_text_stays_text_and_the_page_stands_alone(box, feishu):
    markup = '"></pre></textarea><script>alert(1)</script><img src=//x>\u202e'
    question = {"question": markup, "options": [{"label": markup, "description": markup, "preview": markup}]}
    suggestion = {"type": "addRules", "rules": [{"toolName": markup}], "behavior": "allow", "destination": "session"}
    everywhere = {"agent_id": "a", "agent_type": markup, "cwd": markup}
    box.ask(box.request(markup, [suggestion], **{markup: markup}) | everywhere)
    box.ask(box.request("AskUserQuestion", questions=[question]))
    feishu.wait(2)
    for link in (link for card in feishu.messages for link in card.buttons.values()):
        page = Browser().open(link)
        assert markup[:-1] + "⟨U+202E⟩" in page.text
        assert not {tag for tag, _ in page.tags} & {"script", "img", "link"}
        assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
        assert page.headers["Cache-Control"] == "no-store"
        assert page.headers["Referrer-Policy"] == "no-referrer"


def test_what_the_card_cuts_or_masks_is_whole_on_the_page(box, feishu):
    command = "API_KEY=hunter2 make\n" + "echo filler\n" * 50_000 + "rm -rf tail"
    hook = box.ask(box.request(command=command))
    card = feishu.wait()
    assert [part in card.text for part in ("hunter2", "rm -rf", "只能在显示完整内容的网页上批准")] == [
        False,
        False,
        True,
    ]
    page = Browser().open(card.link("allow"))
    assert command in page.text
    page.submit()
    assert decision(hook) == {"behavior": "allow"}


def test_beyond_loopback_each_browser_needs_the_passcode_once(box, feishu):
    port = free_port()
    box.configure(CALLBACK_SERVER_URL="https://tunnel.example/cn/", CALLBACK_SERVER_PORT=port)
    hook = box.ask(box.request(command="make secret-plan"))
    card = feishu.wait()
    assert card.link("allow").startswith("https://tunnel.example/cn/allow?id=")
    assert "这台电脑" not in card.text
    link = card.link("allow").replace("https://tunnel.example", f"http://127.0.0.1:{port}")
    passcode = re.search(r"Passcode: (\S+)", box.cli("doctor").stdout)[1]
    assert passcode not in box.server("status").stdout + box.log + str(feishu.messages)

    phone = Browser()
    gate = phone.open(link)
    for page in (gate, gate.submit(passcode="wrong"), gate.submit(passcode=""), gate.submit()):
        assert "secret-plan" not in page.text
        assert page.find("input")[0]["name"] == "passcode"
    assert "secret-plan" in gate.submit(passcode=passcode.upper().replace("-", " ")).text
    page = phone.open(link)
    page.browser = Browser()  # the cookie is lost between opening and confirming
    gate = page.submit(action="deny", reason="typed <before>")
    assert gate.status == 403
    assert "口令不对" not in gate.text
    page = gate.submit(passcode=passcode)
    assert "typed <before>" in page.text
    assert hook.poll() is None
    page.submit(reason="typed <before>")
    assert decision(hook) == {"behavior": "deny", "message": "typed <before>"}


@pytest.mark.isolated
def test_a_host_beyond_loopback_needs_the_passcode(box, feishu):
    box.configure(CALLBACK_SERVER_HOST="0.0.0.0")
    box.ask(box.request(command="make"))
    link = urlsplit(feishu.wait().link("allow"))
    assert "输入口令" in Browser().open(link._replace(netloc=f"127.0.0.1:{link.port}").geturl()).text


def test_an_address_beyond_loopback_is_exposed_wherever_its_links_point():
    assert server.Address("0.0.0.0", 8787, "http://localhost:8787").is_exposed


def test_a_tunnel_that_a_later_session_names_guards_the_earlier_links_too(box, feishu):
    box.configure(CALLBACK_SERVER_PORT=free_port())
    box.ask(box.request(command="make"))
    link = feishu.wait().link("allow")
    assert "make" in Browser().open(link).text
    box.ask(box.request(command="other"), {"CALLBACK_SERVER_URL": "https://tunnel.example"})
    feishu.wait(2)
    assert "make" not in Browser().open(link).text


@pytest.mark.parametrize("cookie", ["claude_notify=", f"claude_notify={server.cookie_for('a guess')}", "other=1"])
def test_a_made_up_cookie_admits_nobody(card, cookie):
    gate = Browser(Host="tunnel.example", Cookie=cookie).open(card.link("allow"))
    assert "输入口令" in gate.text
    assert "make" not in gate.text


def test_what_is_posted_to_the_passcodes_page_stays_text(card):
    markup = '"><script>'
    gate = Browser(Host="tunnel.example").open(card.link("allow"), {markup: markup})
    assert {"type": "hidden", "name": markup, "value": markup} in gate.find("input")
    assert gate.find("script") == []


def test_a_request_that_is_over_is_not_shown_in_the_moment_before_it_closes(home):
    verdict = server.Verdict("en", {server.Action.ALLOW: "Approve"}, "")
    request = Mock(verdict=verdict, look=lambda: server.Ending.TERMINAL)
    with server.PageServer("127.0.0.1", 0, Mock(find=lambda token: request)) as page:
        assert page.respond("/allow?id=t", Message(), None).status == 410


@pytest.mark.parametrize("header", [{"Host": "rebound.example"}, {"X-Forwarded-For": "unknown"}, {"Host": "[bad"}])
def test_so_does_a_tunnel_that_we_were_not_told_of(box, card, header):
    gate = Browser(**header).open(card.link("allow"))
    pasted = box.run(["sh", "-c", re.search(r"python3 \S+ doctor", gate.text)[0]])
    assert "make" in gate.submit(passcode=re.search(r"Passcode: (\S+)", pasted.stdout)[1]).text


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x00\xff garbage\r\n\r\n", 400),
        (b"PUT /allow HTTP/1.1\r\n\r\n", 501),
        (b"POST /allow HTTP/1.1\r\n\r\n", 411),
        (b"POST /allow HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400),
        (b"POST /allow HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 413),
        (b"POST /allow HTTP/1.1\r\nContent-Length: 1000001\r\n\r\n", 413),
        (b"POST /allow HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0", 400),
        (b"POST /allow HTTP/1.1\r\nContent-Length: 50\r\n\r\nslow", 408),
        pytest.param(b"GET /" + b"a" * 65_532, 414, id="long line"),
    ],
)
def test_bad_requests_are_refused(card, sent, status):
    with connect(card) as connection:
        connection.sendall(sent)
        assert connection.recv(100).startswith(b"HTTP/1.0 %d" % status)


def test_stalled_clients_hold_nobody_up_and_are_cut_off(card, hook):
    stalled = [connect(card) for _ in range(100)]
    press(card, "allow")
    assert decision(hook) == {"behavior": "allow"}
    for connection in stalled:
        with connection:
            assert connection.recv(1) == b""
