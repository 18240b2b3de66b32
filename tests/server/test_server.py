"""The server's lifetime, and upgrades."""

import hashlib
import json
import os
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from fake_app import APP_ID, OWNER, ChatMessage
from sandbox import HEADLESS, INTERACTIVE, Desk, copy_product, decision, set_constants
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


def test_it_leaves_when_its_state_folder_is_deleted(box, app):
    box.fire(box.turn())
    old, link = box.status()["pid"], app.link()
    shutil.rmtree(box.folder / "state", ignore_errors=True)
    box.fire(box.turn("Second?"))
    until(lambda: not link.open and old not in box.processes())
    assert "Second?" in app.wait(2).text
    assert box.status()


def test_in_the_foreground_there_is_only_one(box, feishu):
    server = box.start(["python3", box.folder / "callback_server.py"])
    assert b"http://127.0.0.1:" in server.stdout.readline()
    assert "already running" in box.server().stderr
    server.send_signal(signal.SIGINT)
    assert server.wait(30) == 0


def test_a_frozen_server_holds_up_no_hook_and_loses_no_card(box, feishu):
    box.tune(START_SECONDS=1, HAND_OFF_SECONDS=0.3)
    box.fire(box.turn("Done."))
    os.kill(box.status()["pid"], signal.SIGSTOP)
    box.fire(box.turn(), wait=False)
    assert "Shall I go on?" in feishu.wait().text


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
