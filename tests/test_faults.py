"""Whatever fails, nothing is lost, doubled or wrongly approved."""

import contextlib
import json
import os
import socket
import subprocess
import time

import pytest

import claude_notify as cn
from browser import press
from sandbox import INTERACTIVE, Desk, decision
from stand_in import free_port, until
from test_permission import keeps_waiting

# Runs the hook with a wall clock that a file moves.
SHIFTED = """import os, runpy, sys, time
real = time.time
time.time = lambda: real() + float(os.readlink(os.path.expanduser("~/jump")))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")"""


@pytest.fixture(params=["webhook", "app"])
def either(request):
    """A sandbox, and the stand-in that it is connected to."""
    names = ("box", "feishu") if request.param == "webhook" else ("chat_box", "app")
    return tuple(map(request.getfixturevalue, names))


def questions(feishu):
    return sorted(word for message in feishu.messages for word in message.text.split() if word.endswith("?"))


def test_feishu_is_down_for_20_seconds(box, feishu, app):
    by_app = {f"CLAUDE_NOTIFY_{name}": value for name, value in app.settings.items()}
    feishu.down = app.down = True
    hooks = []
    for env in ({}, by_app):
        box.fire(box.turn("Q?"), env, wait=False)
        hooks.append(box.ask(box.request(command="make") | {"session_id": str(len(hooks))}, env))
    time.sleep(20)
    feishu.down = app.down = False
    feishu.wait(2, 60), app.wait(2, 60)
    press(next(card for card in feishu.messages if card.buttons), "deny")
    app.click(next(card for card in app.messages if card.buttons), "拒绝运行")
    assert [decision(hook)["behavior"] for hook in hooks] == ["deny", "deny"]
    box.settle()
    assert (questions(feishu), questions(app), len(feishu.messages), len(app.messages)) == (["Q?"], ["Q?"], 2, 2)


def test_50_stops_at_once_against_5_a_second(either):
    box, feishu = either
    events = [box.event("Stop", session_id=f"s{n}", last_assistant_message=f"Q{n:02}?") for n in range(50)]
    for hook in [box.ask(event) for event in events]:
        assert hook.wait(60) == 0
    until(lambda: not box.processes("--worker"), 150)
    assert (questions(feishu), box.outbox) == ([f"Q{n:02}?" for n in range(50)], [])
    assert "will retry" in box.log
    assert len(box.processes("--on-demand")) == hasattr(feishu, "links")


def test_the_sender_is_killed_before_feishu_has_the_card(either):
    box, feishu = either
    feishu.down = True
    box.fire(box.turn("First?"), wait=False)
    until(lambda: "will retry" in box.log)
    box.kill()
    feishu.down = False
    box.fire(box.turn("Second?"))
    box.fire(box.turn("Done."))
    assert (questions(feishu), box.outbox) == (["First?", "Second?"], [])


def test_an_apps_sender_is_killed_after_feishu_has_the_card(chat_box, app):
    app.stalled = True
    chat_box.fire(chat_box.turn("First?"), wait=False)
    app.wait()
    chat_box.kill()
    app.stalled = False
    chat_box.fire(chat_box.turn("Done."))
    until(lambda: not chat_box.outbox)
    assert (questions(app), app.count("messages")) == (["First?"], 2)
    app.say("go", app.wait())
    assert "Did: go" in app.wait(2).text


def test_the_server_is_killed_with_requests_waiting(either):
    box, feishu = either
    hooks = [box.ask(box.request(command=f"make {n}")) for n in range(3)]
    until(lambda: box.log.count("sent (permission") == 3)
    box.kill("--on-demand")
    assert list(map(decision, hooks)) == [None] * 3
    box.settle()
    assert len(feishu.messages) == 3
    assert (box.folder / "state/server.sock").exists()
    box.ask(box.request(command="make again"))
    assert feishu.wait(4).buttons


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
def test_a_state_folder_that_cannot_be_written(either, fault):
    box, feishu = either
    (state := box.folder / "state").mkdir()
    options = "ro" if fault == "read-only" else "size=4k"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", state], check=True)
    with contextlib.suppress(OSError):
        (state / "filler").write_bytes(bytes(8192))
    box.fire(box.turn("Q?"))
    box.fire(box.turn("Done."))
    hook = box.ask(box.request(command="make"))
    assert "make" in feishu.wait(2).text
    assert (keeps_waiting(hook) if feishu.wait(2).buttons else decision(hook) is None) is True
    assert (questions(feishu), len(feishu.messages)) == (["Q?"], 2)
    assert "BROKEN State" in box.cli("doctor").stdout


@pytest.mark.parametrize(
    "junk",
    [b"", b"\0\xff{", b"inf", b'{"token": [], "seconds": "x", "fired": "x", "format": [], "notice": 1, "text": 0}'],
)
def test_every_state_file_is_corrupt(chat_box, app, junk):
    box, state = chat_box, chat_box.folder / "state"
    box.fire(box.turn("First?"))
    box.kill()
    until(lambda: not any(link.open for link in app.links))
    extras = [state / name for name in ("muted-until", "alert", "passcode", "outbox/1-1.json")]
    for path in [*filter(os.path.isfile, state.rglob("*")), *extras]:
        path.write_bytes(junk)
    assert box.fire(box.turn("Second?"), INTERACTIVE | {"NOTIFY_DELAY": "0"}) == ""
    assert questions(app) == ["First?", "Second?"]
    assert "knows no session" in app.answers_to(app.say("go", app.wait()))[0]
    assert ("Error" in box.log, box.cli("doctor").returncode) == (False, 0)


def test_a_damaged_card_in_the_outbox_is_told_and_blocks_no_other(box, feishu):
    feishu.script = [(200, {"code": 19022})] * 2
    box.fire(box.turn("First?")), box.fire(box.turn("Second?"))
    box.outbox[0].write_bytes(box.outbox[0].read_bytes().replace(b'"blocks"', b'"blo?ks"'))
    box.fire(box.turn("Done."))
    assert ("damaged in the outbox" in feishu.wait().title, questions(feishu), box.outbox) == (True, ["Second?"], [])


def test_a_damaged_passcode_is_replaced(box):
    box.configure(CALLBACK_SERVER_URL="https://example.com", CALLBACK_SERVER_PORT=free_port())
    (box.folder / "state").mkdir()
    (box.folder / "state/passcode").write_bytes(b"\0\0\xff-\n")
    assert len(box.cli("doctor").stdout.partition("Passcode: ")[2].split()[0]) == 14


def shifted(box, event, *arguments, env=()):
    (box.home / "jump").symlink_to("0")
    process = box.start(["python3", "-c", SHIFTED, box.folder / "claude_notify.py", *arguments], env)
    process.stdin.write(json.dumps(event).encode())
    process.stdin.close()
    return process


def jump(box, seconds):
    (box.home / "next").symlink_to(str(seconds))
    (box.home / "next").replace(box.home / "jump")


@pytest.mark.parametrize("seconds", [-cn.DAY, 3 * cn.DAY])
def test_the_clock_jumps_while_a_card_is_held(box, feishu, seconds):
    box.configure(NOTIFY_DELAY=2)
    worker = shifted(box, box.turn("Q?"), "--worker", time.time(), env=Desk(box).env)
    until(lambda: box.outbox)
    jump(box, seconds)
    assert (worker.wait(30), questions(feishu), box.outbox) == (0, ["Q?"], [])


@pytest.mark.parametrize(("seconds", "timeout"), [(-cn.DAY, 3), (cn.DAY, 3600)])
def test_the_clock_jumps_while_a_request_waits(box, feishu, seconds, timeout):
    box.configure(PERMISSION_REQUEST_TIMEOUT=timeout)
    hook = shifted(box, box.request(command="make"))
    until(lambda: "sent (permission" in box.log)
    jump(box, seconds)
    assert (decision(hook), "expired" in box.log, len(feishu.messages)) == (None, True, 1)


def test_marks_from_before_the_clock_jumped_back_hide_no_card(box, feishu):
    waiting = box.event("Notification", notification_type="permission_prompt", message="Q?")
    box.fire(waiting), box.fire(box.event("SessionEnd", reason="clear"))
    marks = box.folder / "state/marks"
    (marks / f"{cn.session_mark(waiting['session_id'], 'covered')}-1").touch()
    for mark in marks.iterdir():
        os.utime(mark, (0, time.time() + 3600))
    box.configure(NOTIFY_DELAY=1)
    box.fire(waiting, Desk(box).env)
    assert len(feishu.messages) == 2


@pytest.mark.parametrize("offset", [-3600, 3600])
def test_a_replys_age_is_judged_by_feishus_clock(chat_box, app, offset):
    app.clock_offset = offset
    chat_box.fire(chat_box.turn())
    assert "late" in app.answers_to(app.say("old", app.wait(), ago=700))[0]
    app.say("new", app.wait())
    assert "Did: new" in app.wait(2).text


def test_an_upgrade_while_the_server_runs(chat_box, app):
    box = chat_box
    box.fire(box.turn(), {"ANTHROPIC_BASE_URL": "http://gateway.invalid"})
    hook = box.ask(box.request(command="make") | {"session_id": "another"})
    card, (old,) = app.wait(2), box.processes("--on-demand")
    with (box.folder / "callback_server.py").open("a") as module:
        module.write("# a later version\n")
    app.click(card, "Approve")
    assert decision(hook) == {"behavior": "allow"}
    until(lambda: len(app.links) == 2 and old not in box.processes())
    app.say("go", app.wait(1))
    assert "Did: go" in app.wait(3).text
    assert (box.runs[0]["env"]["ANTHROPIC_BASE_URL"], card.patches) == ("http://gateway.invalid", 1)


def test_a_provider_switcher_rewrites_settings(box, feishu):
    switched = {"env": {"ANTHROPIC_BASE_URL": "https://gateway.example"}}
    box.settings.write_text(json.dumps(switched))
    done = box.cli("doctor")
    assert (done.returncode, "provider switchers" in done.stdout, "claude_notify.py install" in done.stdout) == (
        1,
        True,
        True,
    )
    box.cli("install")
    assert (box.cli("doctor").returncode, json.loads(box.settings.read_bytes())["env"]) == (0, switched["env"])


def test_state_and_log_stay_bounded_over_10000_events(home, monkeypatch):
    def post(body, destination, uuid):
        return cn.Delivery("broken" if number >= 9450 else "sent", message_id=uuid)

    (cn.HOME / ".env").write_text("FEISHU_APP_ID=cli_a\nFEISHU_APP_SECRET=s\nFEISHU_OWNER_ID=ou_a\n")
    monkeypatch.setattr(cn, "post_message", post)
    monkeypatch.setattr(cn, "can_have_buttons", lambda: False)
    for number in range(10_000):
        event = {"hook_event_name": "Stop", "session_id": str(number), "cwd": str(home), "last_assistant_message": "Q?"}
        cn.work(cn.encode(event), time.time())
    counts = {folder: len(list(folder.iterdir())) for folder in (cn.MARKS, cn.MESSAGES, cn.OUTBOX)}
    assert all(500 <= counts[folder] <= 2000 for folder in counts)
    assert (counts[cn.OUTBOX], cn.read_state(max(cn.OUTBOX.iterdir()))["notice"]["session"]) == (500, "9999")
    assert sum(path.stat().st_size for path in cn.HOME.rglob("*") if path.is_file()) < 1_500_000
    assert "dropped from a full outbox" in cn.LOG_FILE.read_text()
