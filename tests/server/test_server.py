"""The server's lifetime, and upgrades."""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from fake_app import APP_ID, OWNER, ChatMessage
from sandbox import HEADLESS, INTERACTIVE, SESSION, Desk, copy_product, decision, keeps_waiting, set_constants
from stand_in import until


def stays(box):
    time.sleep(1)  # past two of its checks
    return bool(box.status())


def test_it_stays_for_an_open_session_and_for_a_day_after_the_last_card(box, feishu):
    box.tune(LINGER_SECONDS=0.5)
    desk = Desk(box)
    box.fire(box.turn("Done."), desk.env)
    assert stays(box)
    box.fire(box.turn())
    desk.process.kill()
    desk.process.wait()
    os.utime(box.folder / "state/marks/last-card", (0, time.time() - 23.9 * 3600))
    assert stays(box)
    os.utime(box.folder / "state/marks/last-card", (0, time.time() - 24.1 * 3600))
    until(lambda: not box.processes())
    assert "Not running" in box.server("status").stdout


def test_it_stays_while_something_is_owed(box, feishu):
    box.tune(LINGER_SECONDS=0.5)
    feishu.down = True
    box.fire(box.turn())
    assert stays(box)


@pytest.mark.parametrize(
    "gone", ["state", "state/server.sock", "the copy that started it", "state, and another starts"]
)
def test_a_held_card_is_still_sent_when_files_are_deleted_under_the_server(box, app, gone):
    desk, folder = Desk(box), box.folder
    if "copy" in gone:
        (folder := box.root / "vendored").mkdir()
        copy_product(box.folder, folder)
    if "another" in gone:
        box.tune(TICK_SECONDS=2)
    box.run(["python3", folder / "claude_notify.py"], desk.env, box.turn("Held?"))
    box.card_on_disk("Held?")
    box.settle()
    path = folder if "copy" in gone else box.folder / gone.split(",")[0]
    shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
    if "another" in gone:
        box.fire(box.event("SessionEnd", session_id="other"))
    time.sleep(1)
    until(lambda: box.outbox and box.processes() == [box.status().get("pid")])
    desk.last_key(999)
    assert "Held?" in app.wait().text
    box.settle()
    assert len(app.messages) == 1


def listening_addresses(pid):
    """Of a process's TCP sockets. IPv6 ones stay in hexadecimal."""
    own = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(os.readlink(descriptor))
    rows = [line.split() for table in Path(f"/proc/{pid}/net").glob("tcp*") for line in table.read_text().splitlines()]
    hosts = [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]
    return [socket.inet_ntoa(int(host, 16).to_bytes(4, sys.byteorder)) if len(host) == 8 else host for host in hosts]


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs /proc")
def test_a_webhooks_page_listens_on_loopback_only(box, feishu):
    box.ask(box.request(command="make"))
    feishu.wait()
    assert listening_addresses(box.status()["pid"]) == ["127.0.0.1"]


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs /proc")
def test_an_app_opens_no_port(box, app):
    box.ask(box.request(command="make"))
    app.wait()
    app.ask("/status")
    assert listening_addresses(box.status()["pid"]) == []


def test_in_the_foreground_there_is_only_one(box, feishu):
    server = box.start(["python3", box.folder / "callback_server.py"])
    assert b"http://127.0.0.1:" in server.stdout.readline()
    assert "already running" in box.server().stderr
    server.send_signal(signal.SIGINT)
    assert server.wait(30) == 0


@pytest.mark.parametrize("content", ["small", "large" * 100_000], ids=["small", "large"])
def test_a_frozen_server_holds_up_no_hook_and_each_event_gets_one_card(box, feishu, content):
    box.tune(FIRST_WORD_SECONDS=0.5, HAND_OFF_SECONDS=0.3, START_SECONDS=100)
    box.fire(box.turn("Done."))
    os.kill(pid := box.status()["pid"], signal.SIGSTOP)
    box.fire(box.turn(), wait=False)
    assert decision(box.ask(box.request("Write", content=content) | {"session_id": "other"})) is None
    feishu.wait(2)
    time.sleep(2.1)  # after which an equal request would be a new one
    os.kill(pid, signal.SIGCONT)
    box.settle()
    assert len(feishu.messages) == 2


def test_a_keystroke_frees_a_subagents_dialog_from_a_frozen_server(box, feishu):
    desk = Desk(box)
    desk.last_key(999)
    hook = box.ask(box.request(command="make") | {"agent_id": "a1"}, desk.env)
    feishu.wait()
    os.kill(box.status()["pid"], signal.SIGSTOP)
    assert keeps_waiting(hook)
    desk.last_key(0)
    assert decision(hook) is None


@pytest.mark.parametrize(("patience", "words"), [(30, "Shall I go on?"), (0.001, f"session {SESSION} needs you")])
def test_a_stop_hook_is_let_go_only_once_its_card_or_a_bare_one_is_on_disk(box, feishu, patience, words):
    box.tune(LET_GO_SECONDS=patience)
    box.fire(box.turn("Done."))
    box.configure(NOTIFY_LANG="en")
    pid, feishu.down = box.status()["pid"], True
    if patience < 1:  # the server never gets past reading this
        os.mkfifo(box.folder / "state/muted-until")
    event = box.turn("An answer. " * 50_000 + "\n\nShall I go on?")
    box.run(["sh", "-c", f"{box.command()[2]}; kill -9 {pid}"], stdin=event)
    (box.folder / "state/muted-until").unlink(missing_ok=True)
    feishu.down = False
    box.fire(box.turn("Done."))
    assert words in feishu.wait().text


def test_a_held_card_is_held_by_the_next_server_too(box, feishu):
    box.configure(NOTIFY_DELAY=0, STOP_NOTIFY_AFTER=0)
    desk = Desk(box)
    desk.status("busy")  # as when another hook sends Claude back to work
    box.fire(box.turn("All done."), desk.env)
    box.kill()
    box.fire(box.event("SessionEnd", session_id="other"))
    assert stays(box)
    assert feishu.messages == []
    desk.status("idle")
    assert "All done." in feishu.wait().text


@pytest.mark.isolated
def test_a_newer_hook_in_another_container_does_not_end_the_server(box, feishu):
    box.fire(box.turn("Done."))
    pid = box.status()["pid"]
    (folder := box.root / "newer").mkdir()
    copy_product(box.folder, folder)
    set_constants(folder, {"__version__": "0.10.0"})
    box.run(["unshare", "-m", "python3", folder / "claude_notify.py"], stdin=box.turn())
    feishu.wait()
    assert box.status()["pid"] == pid


@pytest.mark.isolated
def test_a_session_in_another_container_is_left_to_a_worker(box, app):
    box.fire(box.turn("Done.") | {"session_id": "outside"})
    assert box.run(["unshare", "-m", *box.command()], stdin=box.turn()).returncode == 0
    assert "Reply to this" not in app.wait().text
    box.settle()
    assert "Not run" in app.ask("go", app.wait()).text
    assert box.runs == []


@pytest.mark.parametrize("where", ["in place", "in another folder", "with another protocol"])
def test_a_newer_version_takes_over_and_nothing_is_lost(box, app, where):
    box.fire(box.turn(), {**HEADLESS, "ANTHROPIC_BASE_URL": "http://gateway.invalid"})
    hook = box.ask(box.request(command="make") | {"session_id": "another"})
    card, old, first_link = app.wait(2), box.status()["pid"], app.link()
    folder = box.folder
    if where != "in place":
        (folder := box.root / "newer").mkdir()
        copy_product(box.folder, folder)
    set_constants(folder, {"PROTOCOL": 4} if "protocol" in where else {"__version__": "0.10.0"})
    box.run(["python3", folder / "claude_notify.py"], stdin=box.turn("Newer?") | {"session_id": "newer"})
    assert "Newer?" in app.card_with("Newer?").text
    until(lambda: not first_link.open and old not in box.processes())
    assert box.status()["pid"] in box.processes(f"{folder}/callback_server.py")
    if "protocol" in where:  # the older hook cannot be served, so its request is left to the terminal, and says so
        assert decision(hook) is None
        until(lambda: card.patches)
    else:
        until(lambda: box.status()["waiting"] and app.click(card, "Approve")["type"] == "success")
        assert decision(hook) == {"behavior": "allow"}
    assert box.reply_to(app, app.wait())["env"]["ANTHROPIC_BASE_URL"] == "http://gateway.invalid"


def test_a_session_that_was_left_stays_closed_after_an_upgrade(box, app):
    box.configure(NOTIFY_DELAY=0)
    box.fire(box.turn(), INTERACTIVE)
    box.fire(box.event("SessionEnd", reason="prompt_input_exit"), INTERACTIVE)
    link = app.link()
    box.tune(__version__="0.10.0")
    until(lambda: not link.open)
    assert "No session is open" in app.ask("/status").text


# --- From 0.2.0

STORED = json.loads((Path(__file__).parent / "stored_by_0_2_0.json").read_text(encoding="utf-8"))


def test_what_0_2_0_stored_opens_whole_under_its_registered_command(box, app):
    destination = hashlib.sha256(json.dumps([app.origin, APP_ID, OWNER]).encode()).hexdigest()[:24]
    for name, record in STORED["files"].items():
        if "fired" in record:
            record = {**record, "fired": time.time() - 100}
        (box.folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps(record).replace("$FOLDER", str(box.folder)).replace("$DESTINATION", destination)
        (box.folder / name).write_text(text)
    question, request = STORED["cards"]
    app.messages.append(open_card := ChatMessage({"msg_type": "interactive", "card": {}}, "earlier"))
    open_card.id = request
    box.run(["sh", "-c", STORED["command"].replace("$FOLDER", str(box.folder))], HEADLESS, box.turn("Done."))
    until(lambda: not box.outbox)
    assert sorted(card["card"]["header"]["subtitle"]["content"] for card in app.cards) == ["Held?", "Parked?"]
    assert open_card.title.startswith("No longer waiting")
    assert box.reply_to(app, SimpleNamespace(id=question))["prompt"] == "go"
