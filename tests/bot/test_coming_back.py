"""Order across outages, and what comes back from disk after a kill or an upgrade."""

import json
import os
import re
import signal
import subprocess
import threading
import time

import pytest

import claude_notify as cn
import isolation
from fake_app import APP_ID, OWNER, ChatMessage
from fake_mod import Mod
from sandbox import HEADLESS, MODULES, REPOSITORY, SESSION, Desk, decision
from stand_in import until
from transcripts import append

pytestmark = pytest.mark.settings(NOTIFY_DELAY=0)


def first_card(box, app, env=(), **fields):
    box.fire({**box.turn(), "permission_mode": "default", **fields}, {**HEADLESS, **dict(env)})
    return app.cards[-1]


def prompts(box):
    return [run["prompt"] for run in box.runs]


def restart(box, app, how):
    links, old = len(app.links), box.status()["pid"]
    box.settle()
    if how == "upgrade":
        box.tune(__version__="0.10.0")
    else:
        os.kill(old, signal.SIGKILL if how == "kill" else signal.SIGTERM)
        until(lambda: old not in box.processes())
    box.fire(box.event("SessionEnd", session_id="other"))
    until(lambda: len(app.links) > links and box.status().get("pid", old) != old)


def test_stop_while_a_run_is_slow_to_start(box, app):
    message = app.say("drop the table", first_card(box, app, {"SLOW_START": "1"}))
    until(lambda: box.processes("bin/claude"))
    assert app.ask("/stop").text.startswith("Stopped")
    assert "Not run" in app.answers_to(message)[0]
    assert box.reply_to(app, app.wait(), "later")["prompt"] == "later"


def test_stop_while_the_bridge_is_suspended(box, app):
    mod = Mod(box)
    mod.end_turn("Shall I push?")
    os.killpg(mod.bridge.pid, signal.SIGSTOP)
    assert app.ask("drop the table", app.wait()).text.startswith("Queued")
    assert "has not stopped" in app.answers_to(stop := app.say("/stop"))[0]
    os.killpg(mod.bridge.pid, signal.SIGCONT)
    assert app.answers_to(stop, 2)[1].startswith("Stopped")
    assert not mod.turn


def reconnect_slowly(app):
    """The history is answered with 429, once the returned event is set."""
    asked, may_answer, links = threading.Event(), threading.Event(), len(app.links)
    app.history_script = [lambda: asked.set() or (may_answer.wait(30) and (429, {"code": 99991400}))]
    app.link().drop()
    assert asked.wait(30)
    until(lambda: len(app.links) > links)
    return may_answer


def test_what_was_missed_comes_first_even_if_it_has_to_be_asked_for_again(box, app):
    card = first_card(box, app)
    app.write("back up the db", card)
    may_answer = reconnect_slowly(app)
    app.say("drop the table", card)
    may_answer.set()
    until(lambda: box.runs[1:])
    assert prompts(box) == ["back up the db", "drop the table"]


def test_nothing_that_was_missed_runs_after_a_later_stop(box, app):
    missed = app.write("back up the db", first_card(box, app))["message_id"]
    may_answer = reconnect_slowly(app)
    app.ask("/stop")
    may_answer.set()
    assert "a later message of yours" in app.answers_to(missed)[0]
    assert box.runs == []


def test_stop_acts_while_feishus_api_hangs(box, app):
    mod = Mod(box)
    mod.begin_turn()
    app.stalled = True
    box.fire(box.turn() | {"session_id": "other"}, HEADLESS, wait=False)
    app.wait()
    app.say("plain words")
    app.say("/stop")
    until(lambda: not mod.turn, 8)  # the call would take ten seconds to fail
    app.stalled = False
    box.settle()
    assert box.runs == mod.prompts == []


def test_no_click_waits_for_another(box, app):
    hook = box.ask(box.request(command="make"))
    app.wait()
    other = box.ask(box.request(command="make other"))
    os.kill(hook.pid, signal.SIGSTOP)  # its click now takes a second
    app.press(app.wait(), "Approve")
    app.click(app.wait(2), "Deny")
    assert len(app.link().acks) == 1
    assert decision(other)["behavior"] == "deny"


def test_a_runs_request_for_input_is_declined_and_the_card_says_so(box, app):
    app.say("FORM", first_card(box, app))
    assert "Did: FORM None {'action': 'decline'}" in app.wait(2).text
    assert "tickets asked for input" in app.wait(2).text


@pytest.mark.parametrize("how", ["kill", "SIGTERM", "upgrade"])
def test_a_held_card_comes_back_whole(box, app, how):
    box.configure(NOTIFY_DELAY=60)
    mod = Mod(box)
    mod.last_key(0)
    mod.end_turn("A line.\n" * 2000 + "\nShall I push?")
    restart(box, app, how)
    mod.wait_until_known()
    assert app.messages == []
    mod.last_key(999)
    card = app.wait()
    app.click(card, "Previous page")
    app.say("yes")
    assert until(lambda: mod.prompts) == ["yes"]
    until(lambda: card.patches)
    app.click(card, "Previous page")
    assert card.title.startswith("Replied")


@pytest.mark.parametrize("how", ["kill", "upgrade"])
def test_an_undelivered_choice_comes_back_with_its_words(box, app, how):
    first, second = Mod(box, "first"), Mod(box, "second")
    app.script = [(503, b"down")] * 1000
    message = app.say("carry on")
    until(lambda: list(box.folder.glob("state/choices/*")) and len(app.script) < 1000)
    restart(box, app, how)
    app.script = []
    second.wait_until_known()
    app.click(app.message_to(message), "shop · second")
    assert until(lambda: second.prompts) == ["carry on"]
    assert first.prompts == []


def test_a_choice_keeps_words_with_a_secret_off_the_disk(box, app):
    Mod(box, "first")
    second = Mod(box, "second")
    offer = app.ask("use API_KEY=Zq8xZq8x12")
    assert box.files_holding("Zq8xZq8x12") == []
    app.click(offer, "shop · second")
    assert until(lambda: second.prompts) == ["use API_KEY=Zq8xZq8x12"]


def test_a_click_after_a_restart_is_told_the_outcome(box, app):
    hook = box.ask(box.request(command="make"))
    approve = app.action(app.wait(), "Approve")
    app.click(app.wait(), "Deny")
    decision(hook)
    until(lambda: not box.outbox)
    restart(box, app, "kill")
    assert "first: Deny" in app.click(app.wait(), approve)["content"]


def with_options(box, app, *options):
    script = f"export CLAUDE_PID=$$; {box.command()[2]}"
    event = box.turn(before=[{"type": "ai-title", "aiTitle": "ghp_" + "Zq8x" * 9}]) | {"permission_mode": "plan"}
    box.run(["sh", "-c", script, *options], {**HEADLESS, "ANTHROPIC_API_KEY": "Zq8x"}, event)
    box.settle()
    box.transcript.unlink()
    (record,) = box.folder.glob("state/sessions/*")
    return json.loads(record.read_bytes())


def test_a_sessions_record_has_its_limits_and_no_secret_and_an_upgrade_keeps_them(box, app):
    record = with_options(box, app, "--disallowedTools", "Bash")
    assert record["folder"] == str(box.project)
    assert record["mode"] == "plan"
    assert record["title"] == "ghp_***"
    assert record["options"] == ["--disallowedTools", "Bash"]
    assert box.files_holding("Zq8x") == []
    restart(box, app, "upgrade")
    assert box.reply_to(app, app.wait())["arguments"][-3:] == ["plan", "--disallowedTools", "Bash"]


def test_options_that_may_hold_a_secret_are_recorded_as_unknown_and_handed_over_in_memory(box, app):
    options = ["--settings", '{"env": {"A": "Zq8x"}}']
    assert with_options(box, app, *options)["options"] is None
    restart(box, app, "upgrade")
    assert box.files_holding("Zq8x") == []
    assert box.reply_to(app, app.wait())["arguments"][-2:] == options


def test_an_upgrade_waits_for_a_running_reply(box, app):
    box.reply_to(app, first_card(box, app), "HOLD")
    old = box.status()["pid"]
    box.tune(__version__="0.10.0")
    box.fire(box.event("SessionEnd", session_id="other"))
    time.sleep(1)  # past two of its checks
    assert box.status()["pid"] == old
    assert app.ask("/stop").text.startswith("Stopped")
    until(lambda: box.status().get("pid", old) != old)


# --- From 0.3.0


def test_what_0_3_0_stored_opens_whole(box, app):
    stored = (REPOSITORY / "tests/bot/stored_by_0_3_0.json").read_text(encoding="utf-8")
    destination = cn.fingerprint(cn.Destination(app.origin, app_id=APP_ID, owner=OWNER))
    stored = stored.replace("$ROOT", str(box.root)).replace("$DESTINATION", destination)
    stored = re.sub(r'"(fired|due|heard)": [0-9.]+', rf'"\1": {time.time() - 100}', stored)
    for name, record in json.loads(stored).items():
        append(box.folder / name, record)
    cards = {}
    for field in ("message_id", "replaces"):
        app.messages.append(card := ChatMessage({"msg_type": "interactive", "card": {}}, "earlier"))
        card.id, cards[field] = re.search(rf'"{field}": "(om_\w+)"', stored)[1], card
    box.fire(box.event("Notification", notification_type="elicitation_dialog", message="A form"), HEADLESS)
    assert app.card_with("Held?").title.startswith("[Late] Claude needs your reply")
    until(lambda: not box.outbox)
    assert cards["replaces"].title.startswith("No longer waiting")
    assert box.reply_to(app, cards["message_id"])["session"] == SESSION
    until(lambda: cards["message_id"].patches)
    assert cards["message_id"].title.startswith("Replied")


def install_0_3_0(box, app):
    app.demands_values = False
    box.folder.mkdir()
    for name in MODULES:
        shown = subprocess.run(["git", "-C", REPOSITORY, "show", f"3a4facf:{name}"], capture_output=True)
        if shown.returncode:
            isolation.missing("needs the repository's history")
        # Where posix_spawn lacks setsid, that version often fails to start a server.
        (box.folder / name).write_bytes(shown.stdout.replace(b", setsid=True", b""))
    box.cli("install")
    box.configure(**app.settings, NOTIFY_LANG="en")
    box.use_client(REPOSITORY / "tests/fake_claude.py")


def test_an_upgrade_while_0_3_0_runs_with_a_request_waiting(bare_box, app):
    box = bare_box
    install_0_3_0(box, app)
    old_command, desk = box.command(), Desk(box)
    question = first_card(box, app, {"ANTHROPIC_BASE_URL": "http://gateway.invalid"})
    hook = box.ask(box.request(command="make") | {"session_id": "waiting"})
    request = app.wait(2)
    box.fire(box.turn("Held?") | {"session_id": "held"}, {**desk.env, "NOTIFY_DELAY": "3"})
    old = box.status()["pid"]

    box.install()
    box.run(old_command, stdin=box.turn("Meanwhile?") | {"session_id": "meanwhile"})
    until(lambda: old not in box.processes() and box.status().get("waiting") and not app.links[0].open)
    app.click(request, "Approve")
    assert decision(hook) == {"behavior": "allow"}
    assert box.reply_to(app, question)["env"]["ANTHROPIC_BASE_URL"] == "http://gateway.invalid"
    until(lambda: question.patches)
    for words in ("Meanwhile?", "Held?", "Did: go"):
        app.card_with(words)
    assert len(app.cards) == 5
