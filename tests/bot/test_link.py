"""The wire formats, and the long connection that speaks them."""

import base64
import json
import os
import random
import shutil
import subprocess
import time

import pytest

import claude_notify as cn
import fake_link
import isolation
from claude_notify_bot.feishu.link import Link, discover, open_websocket
from claude_notify_bot.feishu.wire import (
    MAX_FRAME_BYTES,
    PAYLOAD,
    PayloadJoiner,
    WebSocketReader,
    ack_frame,
    bytes_in,
    decode_fields,
    frame_headers,
    ping_frame,
    websocket_accept,
    websocket_frame,
)
from fake_app import APP_ID, APP_SECRET, TICKET, FeishuApp
from fake_link import SERVICE, websocket
from network import HOST, Proxy, make_certificate
from sandbox import REPOSITORY, decision
from stand_in import free_port, until

# Made with the protobuf classes of Feishu's Python SDK, from invented contents.
PING = "0800100018f681801020002a0c0a0474797065120470696e67"
CLICK_HEAD = (
    "08ac02108580808080808080800118f681801020012a0d0a047479706512056576656e742a100a0a6d6573736167655f696412026d31"
    "2a080a0373756d1201312a080a037365711201302a0e0a0874726163655f696412027431"
)
CLICK = bytes.fromhex(CLICK_HEAD + "4202") + b"{}"


def test_a_ping():
    assert ping_frame(SERVICE).hex() == PING


def test_an_event_and_its_acknowledgement():
    frame = decode_fields(CLICK)
    headers = {"type": "event", "message_id": "m1", "sum": "1", "seq": "0", "trace_id": "t1"}
    assert frame[:4] == [(8, 300), (16, 2**63 + 5), (24, SERVICE), (32, 1)]
    assert frame_headers(frame) == headers
    assert fake_link.frame(headers, b"{}") == CLICK
    verdict = b'{"code": 200, "data": "e30="}'
    assert ack_frame(frame, 200, {}, 0).hex() == CLICK_HEAD + "2a0b0a0662697a5f7274120130421d" + verdict.hex()


def test_feishus_own_sdk_reads_our_frames_and_we_read_its():
    judge = os.environ.get("TEST_SDK_PYTHON") or isolation.missing("needs a Python with lark-oapi in TEST_SDK_PYTHON")

    def ask(mode, data):
        command = [judge, "-W", "ignore", REPOSITORY / "tests/sdk_judge.py", mode]
        return json.loads(
            subprocess.run(command, input=json.dumps(data), capture_output=True, text=True, check=True).stdout
        )

    rng = random.Random(os.environ.get("TEST_SEED", "1"))
    events = [
        {"SeqID": rng.getrandbits(64), "LogID": rng.getrandbits(64), "service": SERVICE, "method": 1}
        | {"headers": {"type": "event", "字": "值" * rng.randrange(99)}, "payload": rng.randbytes(size).hex()}
        for size in rng.choices([1, 127, 128, 20_000], k=40)
    ]
    frames = [decode_fields(bytes.fromhex(data)) for data in ask("write", events)]
    assert [frame_headers(frame) for frame in frames] == [event["headers"] for event in events]
    assert [bytes_in(frame, PAYLOAD)[0].hex() for frame in frames] == [e["payload"] for e in events]
    ours = [ping_frame(SERVICE), *(ack_frame(frame, 200, None, 7) for frame in frames)]
    ping, *acks = ask("read", [frame.hex() for frame in ours])
    assert ping == {"SeqID": 0, "LogID": 0, "service": SERVICE, "method": 0, "headers": {"type": "ping"}, "payload": ""}
    verdict = b'{"code": 200}'.hex()
    assert acks == [{**event, "headers": {**event["headers"], "biz_rt": "7"}, "payload": verdict} for event in events]


def test_an_acknowledgement_keeps_fields_that_we_do_not_know():
    unknown = b"\x4a\x02id\x55\x01\x02\x03\x04\x59" + bytes(8)
    assert ack_frame(decode_fields(CLICK + unknown), 500, None, 7).endswith(b'{"code": 500}' + unknown)


def test_the_examples_of_rfc_6455():
    assert websocket_frame(1, b"Hello", bytes.fromhex("37fa213d")).hex() == "818537fa213d7f9f4d5158"
    assert websocket_accept("dGhlIHNhbXBsZSBub25jZQ==") == "s3pPLMBiTxaQ9kYGzzhZRbK+xOo="


@pytest.mark.parametrize(
    "data",
    [
        b"\x82\x7f" + (MAX_FRAME_BYTES + 1).to_bytes(8, "big"),
        websocket(bytes(MAX_FRAME_BYTES), final=False) + b"\x80\x01",
        b"\x82\x81",
        b"\xc2\x00",
        b"\x09\x00",
        b"\x89\x7e",
        b"\x80\x00",
        b"\x02\x00\x82\x00",
    ],
    ids=["large", "large in all", "masked", "reserved", "split ping", "long ping", "no start", "two starts"],
)
def test_a_bad_websocket_frame_is_refused_before_its_payload_comes(data):
    with pytest.raises(cn.Problem):
        list(WebSocketReader().feed(data))


def test_split_payloads():
    def add(name, seq, payload, now=0, count=2):
        return joiner.add({"message_id": name, "sum": str(count), "seq": str(seq)}, payload, now)

    joiner = PayloadJoiner()
    assert [add("a", 1, b"2"), add("b", 0, b"x"), add("a", 1, b"2"), add("a", 0, b"1")] == [None, None, None, b"12"]
    assert add("b", 1, b"y", now=11) is None
    for arguments in [("c", 2, b""), ("c", "x", b""), ("c", 0, b"", 0, 10**6), ("c", 0, bytes(2_000_001))]:
        with pytest.raises(cn.Problem):
            add(*arguments)


@pytest.fixture
def link(app, box):
    app.config["PingInterval"] = 0.5
    box.fire(box.turn())
    yield app.link()
    assert TICKET not in box.server("status").stdout
    assert box.files_holding(TICKET) == []


def test_pings_go_both_ways_and_a_pong_sets_the_interval(app, link):
    until(lambda: len(link.pings) >= 3)
    assert link.pongs == [b"hello"]
    app.config["PingInterval"] = 90
    time.sleep(1.2)
    count = len(link.pings)
    time.sleep(1.2)
    assert len(link.pings) == count
    assert len(app.links) == 1


def test_only_the_part_that_completes_a_payload_is_acknowledged(app, link):
    ack = app.push("another.event", {"text": "字" * 40_000}, parts=4, fragments=3)
    assert ack["code"] == 200
    assert ack["headers"]["seq"] == "0"
    assert "data" not in ack


def test_a_damaged_frame_is_skipped(app, link):
    link.write(websocket(b"\x08") + websocket(b"text", 1) + websocket(fake_link.frame({"sum": "x"}, b"")))
    for event in (None, [], {"message": 1, "action": "x", "operator": []}):
        assert app.push("card.action.trigger", event)["code"] == app.push("im.message.receive_v1", event)["code"] == 200
    assert len(app.links) == 1


@pytest.mark.parametrize("how", ["drop", "close", "silence", "oversize"])
def test_it_reconnects(app, box, link, how):
    hook = box.ask(box.request(command="make"))
    card = app.wait(2)
    link.silent = how == "silence"
    link.write({"close": websocket(b"\x03\xe8", 8), "oversize": b"\x82\x7f" + b"\x7f" * 8}.get(how, b""))
    how == "drop" and link.drop()
    until(lambda: len(app.links) > 1)
    app.click(card, "Approve")
    assert decision(hook) == {"behavior": "allow"}
    assert app.count("endpoint") == len(app.links)


class Enough(BaseException):
    pass


def link_to(app, monkeypatch, attempts):
    """Runs a link in this process until it has paused so many times, and returns it with those pauses."""

    def pause(seconds):
        pauses.append(seconds)
        if len(pauses) == attempts:
            raise Enough

    link, pauses = Link(cn.Destination(app.origin, APP_SECRET, "", APP_ID), print, list), []
    monkeypatch.setattr(link._needed, "wait", pause)
    with pytest.raises(Enough):
        link._keep_connected()
    return link, pauses


def test_it_backs_off_and_never_gives_up(app, home, monkeypatch):
    app.handshake_refusal = (403, {})
    _, pauses = link_to(app, monkeypatch, 50)
    assert all(min(2**n, 120) / 2 <= pause <= min(2**n, 120) for n, pause in enumerate(pauses))
    assert cn.LOG_FILE.read_text().count("\n") == 1


def test_it_notices_a_sleep_without_waiting_for_two_pings(app, home, monkeypatch):
    real_time = time.time
    monkeypatch.setattr("claude_notify_bot.feishu.link.CLOCK_CHECK_SECONDS", 0.1)
    monkeypatch.setattr(time, "time", lambda: real_time() + 3600 * bool(app.links and app.links[0].pings))
    assert "slept" in link_to(app, monkeypatch, 1)[0].problem


def test_a_secure_api_cannot_name_a_plain_link(monkeypatch):
    answer = cn.Response(200, {"code": 0, "data": {"URL": f"ws://a/?ticket={TICKET}"}})
    monkeypatch.setattr(cn, "fetch", lambda *_: answer)
    with pytest.raises(cn.Problem, match="no secure address"):
        discover(cn.Destination("https://open.feishu.cn"))


# --- TLS and proxies


@pytest.fixture
def secure(tmp_path):
    if not shutil.which("openssl"):
        isolation.missing("needs openssl, to make a certificate")
    context, certificate = make_certificate(tmp_path)
    with FeishuApp(context) as app:
        app.certificate = str(certificate)
        yield app


@pytest.mark.smoke
def test_everything_goes_through_the_proxy_over_tls(secure, bare_box):
    with Proxy(secure) as proxy:
        secure.origin = f"https://{HOST}"
        bare_box.install()
        bare_box.configure(**secure.settings)
        env = {"HTTPS_PROXY": proxy.origin.replace("//", "//me:p%40ss@"), "SSL_CERT_FILE": secure.certificate}
        hook = bare_box.ask(bare_box.request(command="make"), env)
        secure.click(secure.wait(), "批准运行")
        assert decision(hook) == {"behavior": "allow"}
        bare_box.fire(bare_box.turn("Done."), {**env, "HTTPS_PROXY": f"http://127.0.0.1:{free_port()}"})
        secure.link().drop()
        until(lambda: len(secure.links) == 2)  # a session with a dead proxy does not take the link down
        assert set(proxy.requests) == {("CONNECT", f"{HOST}:443", "Basic " + base64.b64encode(b"me:p@ss").decode())}


def test_one_projects_proxy_and_certificates_never_apply_to_anothers(secure, bare_box):
    box = bare_box
    box.install()
    box.configure(**secure.settings)
    box.fire(box.turn("Trusting?"), {"SSL_CERT_FILE": secure.certificate})
    (other := box.root / "other").mkdir()
    box.fire(box.turn("Not trusting?") | {"cwd": str(other), "session_id": "other"})
    box.fire(box.turn("Trusting again?"), {"SSL_CERT_FILE": secure.certificate})
    assert ["Not trusting?" in card.text for card in secure.cards] == [False, False]
    assert "certificate cannot be verified" in box.log
    assert len(box.outbox) == 1


@pytest.mark.isolated
@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "ALL_PROXY"])
def test_a_proxy_that_cannot_be_used_is_named_with_the_cure(box, feishu, variable):
    with Proxy(None) as proxy:
        box.configure(FEISHU_WEBHOOK_URL=f"https://{HOST}/hook")
        env = {variable: proxy.origin.replace("http", "socks5")}
        box.fire(box.turn(), env)
        for said in (box.log, box.cli("doctor", env=env).stdout):
            assert "SOCKS" in said or "ALL_PROXY is not used" in said
            assert "set HTTPS_PROXY to your proxy's HTTP port" in said
        assert proxy.requests == []


def test_a_plain_request_goes_to_the_proxy_whole(app):
    with Proxy(app) as proxy:
        assert cn.fetch(f"http://{HOST}/a?b", {}, 10, cn.NetworkSettings(http_proxy=proxy.origin)).body == {"code": 0}
        assert proxy.requests == [("POST", f"http://{HOST}/a?b", None)]


@pytest.mark.parametrize(
    ("url", "proxy"),
    [("https://a.example/x", "p:1"), ("https://ws.feishu.cn/x", ""), ("https://localhost", ""), ("http://a", "")],
)
def test_no_proxy(url, proxy):
    network = cn.NetworkSettings.of({"HTTPS_PROXY": "http://p:1/", "no_proxy": "other, .feishu.cn"})
    assert cn.proxy_for(url, network) == (proxy, {})


def test_the_link_verifies_the_certificate_and_its_name(secure, tmp_path):
    with pytest.raises(OSError, match="certificate cannot be verified") as refusal:
        open_websocket(f"{secure.origin}/ws/?ticket={TICKET}", cn.NetworkSettings())
    assert TICKET not in str(refusal.value)
    secure.tls, certificate = make_certificate(tmp_path, "DNS:another.test")
    with pytest.raises(OSError, match="mismatch"):
        open_websocket(f"{secure.origin}/ws/?ticket={TICKET}", cn.NetworkSettings(ssl_cert_file=str(certificate)))
    assert secure.calls == []


def test_an_empty_certificate_store(secure, bare_box):
    bare_box.install()
    bare_box.configure(**secure.settings)
    empty = {"SSL_CERT_FILE": str(bare_box.root / "none"), "SSL_CERT_DIR": str(bare_box.project)}
    done = bare_box.cli("doctor", env=empty)
    assert done.returncode == 1
    assert "Install Certificates.command" in done.stdout
    assert secure.calls == []
    assert bare_box.cli("doctor", env={**empty, "SSL_CERT_FILE": secure.certificate}).returncode == 0
    assert len(secure.cards) == 1
