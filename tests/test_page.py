"""The page that the buttons open."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from browser import Browser, press
from sandbox import decision
from stand_in import free_port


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
        assert (page.status, page.find("button")[0]["type"]) == (200, "submit")
    assert "1 waiting" in box.server("status").stdout
    press(card, "deny")
    assert decision(hook)["behavior"] == "deny"


def test_a_post_from_someone_who_only_saw_the_link_does_not_decide(box, card):
    assert Browser().open(card.link("allow"), {"key": "猜"}).status == 403
    assert "1 waiting" in box.server("status").stdout


def test_the_first_answer_wins(card, hook):
    pages = [Browser().open(card.link(action)) for action in ("allow", "deny") * 5]
    with ThreadPoolExecutor(10) as pool:
        replies = list(pool.map(lambda page: page.submit(), pages))
    label = {"allow": "批准运行", "deny": "拒绝运行"}[decision(hook)["behavior"]]
    (winner,) = [reply for reply in replies if reply.status == 200]
    assert f"✓ {label}" in winner.text
    for late in (reply for reply in replies if reply is not winner):
        assert (late.status, "✓" in late.text) == (410, False)
        assert f"已有人先从飞书作答：{label}" in late.text


def test_an_unknown_token_learns_nothing(card):
    page = Browser().open(card.link("allow")[:-1] + "x")
    assert (page.status, "make" in page.text) == (404, False)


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
        assert (page.headers["Cache-Control"], page.headers["Referrer-Policy"]) == ("no-store", "no-referrer")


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
        assert ("secret-plan" in page.text, page.find("input")[0]["name"]) == (False, "passcode")
    assert "secret-plan" in gate.submit(passcode=passcode.upper().replace("-", " ")).text
    page = phone.open(link)
    assert Browser().open(link, {"key": page.find("input")[0]["value"]}).status == 403
    page.submit()
    assert decision(hook) == {"behavior": "allow"}


@pytest.mark.isolated
def test_a_host_beyond_loopback_needs_the_passcode(box, feishu):
    box.configure(CALLBACK_SERVER_HOST="0.0.0.0")
    box.ask(box.request(command="make"))
    link = urlsplit(feishu.wait().link("allow"))
    assert "输入口令" in Browser().open(link._replace(netloc=f"127.0.0.1:{link.port}").geturl()).text


@pytest.mark.parametrize("header", [{"Host": "rebound.example"}, {"X-Forwarded-For": "unknown"}, {"Host": "[bad"}])
def test_so_does_a_tunnel_that_we_were_not_told_of(card, header):
    assert "输入口令" in Browser(**header).open(card.link("allow")).text


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x00\xff garbage\r\n\r\n", 400),
        (b"PUT /allow HTTP/1.1\r\n\r\n", 501),
        (b"POST /allow HTTP/1.1\r\n\r\n", 411),
        (b"POST /allow HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400),
        (b"POST /allow HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 413),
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
