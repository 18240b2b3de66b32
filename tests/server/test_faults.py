"""Whatever fails, nothing is lost, doubled or wrongly approved."""

import contextlib
import os
import signal
import socket
import subprocess
import time

import pytest

import claude_notify as cn
from browser import Browser, press
from events import hook_event
from sandbox import INTERACTIVE, Desk, decision, keeps_waiting
from stand_in import free_port, until
from transcripts import append, started, user

# Put into a sandbox's copy of the module: a wall clock that a file moves.
SHIFTED = """
real_time = time.time
time.time = lambda: real_time() + float(os.readlink(os.path.expanduser("~/jump")))
"""


either = pytest.mark.parametrize("box", [False, True], ids=["webhook", "app"], indirect=True)


@pytest.fixture
def destination(request, box):
    """The stand-in that the box is connected to."""
    return request.getfixturevalue("app" if request.node.callspec.params["box"] else "feishu")


def questions(feishu):
    return sorted(word for message in feishu.messages for word in message.text.split() if word.endswith("?"))


def answer(feishu, card):
    if hasattr(feishu, "click"):
        feishu.click(card, "Approve")
    else:
        press(card, "allow")


def question(box, number):
    return box.event("Stop", session_id=f"s{number}", last_assistant_message=f"Q{number:02}?")


def subtitles(feishu):
    return [message["card"]["header"]["subtitle"]["content"] for message in feishu.messages]


@either
def test_after_an_outage_all_that_is_still_wanted_arrives_in_order_with_no_further_event(box, destination):
    box.tune(ALERT_AFTER_SECONDS=0.3, LATE_SECONDS=0.3)  # as if it lasted for long
    destination.down, destination.limits_rate = True, False
    hook = box.ask(box.request(command="make"))
    told = [box.fire(question(box, number)) for number in range(10)]
    box.transcript = box.transcript.with_name("desk.jsonl")
    told.append(box.fire(box.turn("Answered at the desk?") | {"session_id": "desk"}))
    append(box.transcript, user("yes"))
    until(lambda: any(told) or (box.folder / "state/alert").exists())  # the next Stop hook tells of the outage
    time.sleep(0.3)  # so that even the last card is late
    destination.down = False
    destination.wait(11)
    answer(destination, destination.wait())
    assert decision(hook) == {"behavior": "allow"}
    until(lambda: not box.outbox)
    assert subtitles(destination) == ["Bash: make", *(f"Q{number:02}?" for number in range(10))]
    assert destination.wait(2).title.startswith(("[迟到]", "[Late]"))


def test_retries_back_off_and_end_only_after_a_day(home, monkeypatch):
    def wait(seconds):
        pauses.append(seconds)
        clock[0] += seconds

    pauses, clock = [], [0.0]
    monkeypatch.setattr(cn.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(cn, "send", lambda *_: cn.Delivery(cn.Outcome.DOWN, "no network"))
    sender = cn.Sender(print, outlasts_faults=True)
    monkeypatch.setattr(sender._changed, "wait", wait)
    sender.entries.append(cn.OutboxEntry(cn.Notice("en", "red", "Claude", "", "", []), cn.Destination("http://a")))
    sender._run()
    assert pauses[:7] == [1, 2, 4, 8, 16, 30, 30]
    assert cn.DAY < sum(pauses) <= cn.DAY + 30
    assert "dropped after a day" in cn.LOG_FILE.read_text()


def test_a_sender_goes_on_after_an_error_at_a_cards_end(home, feishu, monkeypatch):
    monkeypatch.setattr(cn.Sender, "_finish", lambda *_: 1 / 0)
    outbox = cn.Outbox()
    for headline in ("Claude 1", "Claude 2"):
        outbox.add(cn.OutboxEntry(cn.Notice("en", "red", headline, "", "", []), cn.Destination(feishu.url)))
    until(lambda: not outbox.entries())
    assert len(feishu.messages) == 2


def test_an_event_that_cannot_be_read_still_tells_which_session_it_is_from(home, feishu, monkeypatch):
    monkeypatch.setattr(cn, "find_request", lambda message: [][0])
    fields = {"hook_event_name": "Stop", "session_id": "s1", "cwd": "/shop", "last_assistant_message": "Go on?"}
    card = cn.prepare_card(hook_event(fields, {"FEISHU_WEBHOOK_URL": feishu.url, "NOTIFY_LANG": "en"}))
    card.entry.file.discard()
    card.entry.attempt()
    assert feishu.wait()["content"]["text"] == "Claude: session s1 needs you. · shop"


def test_a_send_that_works_wakes_the_connection(box, app):
    module = box.folder / "claude_notify_bot/feishu/link.py"
    module.write_text(module.read_text().replace("self._needed.wait(pause * ", "self._needed.wait(9999 * "))
    app.down = True
    hook = box.ask(box.request(command="make"))
    until(lambda: app.count("endpoint") and app.count("token"))
    app.down = False
    app.click(app.wait(), "Approve")
    assert decision(hook) == {"behavior": "allow"}


@pytest.mark.parametrize("patience", [30, 0.2], ids=["answers in the end", "never answers"])
def test_a_slow_webhook_gets_two_copies_at_most(box, feishu, patience):
    box.tune(REQUEST_SECONDS=0.2, PATIENT_SECONDS=patience)
    feishu.latency = 0.6
    box.fire(box.turn())
    until(lambda: not box.outbox)
    feishu.wait(2)
    time.sleep(1)
    assert len(feishu.messages) == 2


def test_a_slow_destination_holds_up_no_other(box, feishu, app):
    app.stalled = True
    box.fire(question(box, 1), {f"CLAUDE_NOTIFY_{name}": value for name, value in app.settings.items()}, wait=False)
    app.wait()
    box.fire(question(box, 2), wait=False)
    assert "Q02?" in feishu.wait(timeout=8).text


@either
def test_20_stops_at_once_against_5_a_second(box, destination):
    destination.limits_rate = True
    for hook in [box.ask(question(box, number)) for number in range(20)]:
        assert hook.wait(60) == 0
    destination.wait(20)
    until(lambda: not box.outbox)
    assert questions(destination) == [f"Q{number:02}?" for number in range(20)]
    until(lambda: box.processes() == [box.status()["pid"]])


def test_a_backlog_goes_in_order_and_live_cards_before_it(box, feishu):
    feishu.limits_rate = False
    for number in range(500):
        notice = {"lang": "en", "colour": "red", "headline": "Claude", "where": "", "asked": f"{number}", "blocks": []}
        record = {
            "format": 2,
            "fired": time.time() - 999 + number,
            "source": str(box.folder / ".env"),
            "notice": notice,
        }
        append(box.folder / f"state/outbox/{number:03}.json", record)
    box.fire(box.turn("Done."), wait=False)
    feishu.wait(3)
    feishu.stalled = True
    time.sleep(0.2)
    sent = len(feishu.messages)
    box.ask(box.request(command="make"))
    box.fire(question(box, 1), wait=False)
    until(lambda: box.status()["under_way"] == 500 - sent + 3)
    feishu.stalled = False
    feishu.wait(502, 60)
    assert sorted(subtitles(feishu)[sent : sent + 2]) == ["Bash: make", "Q01?"]
    assert [title for title in subtitles(feishu) if title.isdecimal()] == list(map(str, range(500)))


@either
def test_the_sender_is_killed_before_feishu_has_the_card(box, destination):
    destination.down = True
    box.fire(box.turn("First?"), wait=False)
    box.card_on_disk("First?")
    box.kill()
    destination.down = False
    box.fire(box.turn("Second?"))
    box.fire(box.turn("Done."))
    assert questions(destination) == ["First?", "Second?"]
    assert box.outbox == []


def test_an_apps_sender_is_killed_after_feishu_has_the_card(box, app):
    app.stalled = True
    box.fire(box.turn("First?"), wait=False)
    app.wait()
    box.kill()
    app.stalled = False
    box.fire(box.turn("Done."))
    until(lambda: not box.outbox)
    assert questions(app) == ["First?"]
    assert app.count("messages") == 2
    app.say("go", app.wait())
    assert "Did: go" in app.wait(2).text


@pytest.mark.parametrize("when", ["held", "in flight", "shown"])
@either
def test_the_server_is_killed_and_the_request_keeps_one_live_card(box, destination, when):
    desk = Desk(box)
    desk.last_key(0 if when == "held" else 999)
    destination.stalled = when == "in flight"
    hook = box.ask(box.request(command="make"), desk.env)
    box.requests_wait()
    if when != "held":
        destination.wait()
        time.sleep(0.2)
    old = box.kill_server()
    until(lambda: not any(link.open for link in getattr(destination, "links", [])[:1]))
    until(lambda: box.status().get("pid", old) != old and box.status()["waiting"])
    destination.stalled = False
    desk.last_key(999)
    time.sleep(0.3)
    answer(destination, destination.wait())
    assert decision(hook) == {"behavior": "allow"}
    until(lambda: not box.outbox)
    assert len(destination.messages) == 1


def test_a_yes_in_the_terminal_while_there_is_no_server_still_wins(box, feishu):
    hook = box.ask(box.request(command="make"))
    feishu.wait()
    hook.send_signal(signal.SIGSTOP)
    box.kill_server()
    append(box.transcript, started("call", "Bash", command="make"))
    hook.send_signal(signal.SIGCONT)
    assert decision(hook) is None
    assert len(feishu.messages) == 1


def test_a_held_card_outlives_the_server_and_is_still_withdrawn_by_an_answer(box, feishu):
    box.configure(NOTIFY_DELAY=2)
    desk = Desk(box)
    box.fire(box.turn("Kept?"), desk.env)
    box.transcript = box.transcript.with_name("other.jsonl")
    box.fire(box.turn("Answered?") | {"session_id": "other"}, desk.env)
    box.kill()
    append(box.transcript, user("yes"))
    box.fire(box.event("SessionEnd", reason="other"))
    until(lambda: not box.outbox)
    assert questions(feishu) == ["Kept?"]


@pytest.mark.parametrize("kind", ["a plain file", "a socket that nobody answers"])
def test_a_stale_socket(box, feishu, monkeypatch, kind):
    (box.folder / "state").mkdir()
    monkeypatch.chdir(box.folder / "state")
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind("server.sock") if "socket" in kind else open("server.sock", "x").close()
    hook = box.ask(box.request(command="make"))
    press(feishu.wait(), "allow")
    assert decision(hook) == {"behavior": "allow"}


@pytest.mark.isolated
@pytest.mark.parametrize("fault", ["read-only", "full"])
@either
def test_a_state_folder_that_cannot_be_written(box, destination, fault):
    (state := box.folder / "state").mkdir()
    options = "ro" if fault == "read-only" else "size=4k"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", state], check=True)
    with contextlib.suppress(OSError):
        (state / "filler").write_bytes(bytes(8192))
    box.fire(box.turn("Q?"))
    box.fire(box.turn("Done."))
    hook = box.ask(box.request(command="make"))
    assert "make" in destination.wait(2).text
    assert bool(destination.wait(2).buttons) == (
        fault == "full"
    )  # a socket needs no room, but cannot be made read-only
    assert keeps_waiting(hook) == (fault == "full")
    assert questions(destination) == ["Q?"]
    assert len(destination.messages) == 2
    assert "BROKEN State" in box.cli("doctor").stdout


@pytest.mark.parametrize(
    "junk",
    [b"", b"\0\xff{", b"inf", b'{"token": [], "seconds": "x", "fired": "x", "format": [], "notice": 1, "text": 0}'],
)
def test_every_state_file_is_corrupt(box, app, junk):
    state = box.folder / "state"
    box.fire(box.turn("First?"))
    box.kill()
    until(lambda: not any(link.open for link in app.links))
    extras = [state / name for name in ("muted-until", "alert", "passcode", "outbox/1-1.json")]
    for path in [*filter(os.path.isfile, state.rglob("*")), *extras]:
        path.write_bytes(junk)
    assert box.fire(box.turn("Second?"), INTERACTIVE | {"NOTIFY_DELAY": "0"}) == ""
    assert questions(app) == ["First?", "Second?"]
    assert "knows no session" in app.answers_to(app.say("go", app.wait()))[0]
    assert "Error" not in box.log
    assert "cannot fetch" not in box.log
    assert box.cli("doctor").returncode == 0


def test_a_damaged_card_in_the_outbox_is_told_and_blocks_no_other(box, feishu):
    feishu.down = True
    box.fire(box.turn("First?"))
    box.fire(box.turn("Second?"))
    box.kill()
    feishu.down = False
    box.outbox[0].write_bytes(box.outbox[0].read_bytes().replace(b'"blocks"', b'"blo?ks"'))
    box.fire(box.turn("Done."))
    assert "damaged in the outbox" in feishu.wait().title
    assert questions(feishu) == ["Second?"]
    assert box.outbox == []


def test_a_damaged_passcode_is_replaced(box):
    box.configure(CALLBACK_SERVER_URL="https://example.com", CALLBACK_SERVER_PORT=free_port())
    (box.folder / "state").mkdir()
    (box.folder / "state/passcode").write_bytes(b"\0\0\xff-\n")
    assert len(box.cli("doctor").stdout.partition("Passcode: ")[2].split()[0]) == 14


@pytest.fixture
def shifted(box):
    (box.home / "jump").symlink_to("0")
    module = box.folder / "claude_notify.py"
    module.write_text(module.read_text().replace("\n__version__ =", f"{SHIFTED}__version__ ="))


def jump(box, seconds):
    (box.home / "next").symlink_to(str(seconds))
    (box.home / "next").replace(box.home / "jump")


@pytest.mark.parametrize("seconds", [-cn.DAY, 3 * cn.DAY])
def test_the_clock_jumps_while_a_card_is_held(box, feishu, shifted, seconds):
    box.configure(NOTIFY_DELAY=1)
    box.fire(box.turn("Q?"), Desk(box).env)
    jump(box, seconds)
    until(lambda: not box.outbox)
    assert questions(feishu) == ["Q?"]


@pytest.mark.parametrize(("seconds", "timeout"), [(-cn.DAY, 3), (cn.DAY, 3600)])
def test_the_clock_jumps_while_a_request_waits(box, feishu, shifted, seconds, timeout):
    box.configure(PERMISSION_REQUEST_TIMEOUT=timeout)
    hook = box.ask(box.request(command="make"))
    card = feishu.wait()
    jump(box, seconds)
    assert decision(hook) is None
    assert "超时" in Browser().open(card.link("allow")).text


def test_marks_from_before_the_clock_jumped_back_hide_no_card(box, feishu):
    waiting = box.event("Notification", notification_type="permission_prompt", message="Q?")
    box.fire(waiting)
    box.fire(box.event("SessionEnd", reason="clear"))
    marks = box.folder / "state/marks"
    (marks / cn.dialog_mark(waiting["session_id"])).touch()
    for mark in marks.iterdir():
        os.utime(mark, (0, time.time() + 3600))
    box.configure(NOTIFY_DELAY=1)
    box.fire(waiting, Desk(box).env)
    assert "Q?" in feishu.wait(2).text


@pytest.mark.parametrize("offset", [-3600, 3600])
def test_a_replys_age_is_judged_by_feishus_clock(box, app, offset):
    app.clock_offset = offset
    box.fire(box.turn())
    assert "late" in app.answers_to(app.say("old", app.wait(), ago=700))[0]
    app.say("new", app.wait())
    assert "Did: new" in app.wait(2).text


def test_state_and_log_stay_bounded(home, monkeypatch):
    def post(body, destination, uuid, attempt):
        return cn.Delivery(cn.Outcome.BROKEN if number >= 400 else cn.Outcome.SENT, message_id=uuid)

    (cn.HOME / ".env").write_text("FEISHU_APP_ID=cli_a\nFEISHU_APP_SECRET=s\nFEISHU_OWNER_ID=ou_a\n")
    monkeypatch.setattr(cn, "post_message", post)
    for name in ("MAX_MARKS", "MAX_MESSAGES", "MAX_OUTBOX"):
        monkeypatch.setattr(cn, name, 20)
    for number in range(440):
        event = {"hook_event_name": "Stop", "session_id": str(number), "cwd": str(home), "last_assistant_message": "Q?"}
        cn.work(cn.new_envelope(cn.encode(event), time.time(), ""))
    for folder in (cn.MARKS, cn.MESSAGES, cn.OUTBOX):
        assert 10 <= len(list(folder.iterdir())) <= 23
    assert cn.read_state(max(cn.OUTBOX.iterdir()))["notice"]["session"] == "439"
    assert "dropped from a full outbox" in cn.LOG_FILE.read_text()
