"""Replies into an open terminal, with a stand-in for the mod's JavaScript."""

import os
import signal

import pytest

from fake_mod import Mod
from sandbox import SESSION, Desk, decision, keeps_waiting
from stand_in import until
from transcripts import append, assistant, result, tool, user


@pytest.fixture
def mod(box):
    return Mod(box)


@pytest.fixture
def card(mod, app):
    mod.end_turn("Shall I push?")
    return app.wait()


@pytest.mark.smoke
def test_a_reply_enters_and_its_turn_is_reported_at_once(box, app, mod, card):
    app.tell("yes\n好", card)
    assert mod.prompts == ["yes\n好"]
    until(lambda: card.patches)
    assert card.title.startswith("Replied · ")
    mod.last_key(0)
    box.cli("mute")
    hook = box.ask(box.request(command="git push"), mod.env)
    app.click(app.wait(2), "Approve")
    assert decision(hook) == {"behavior": "allow"}
    mod.end_turn("Pushed.")
    assert "Pushed." in app.wait(3).text
    assert box.runs == []
    box.cli("unmute")
    mod.end_turn("A quick turn at the desk.")
    box.settle()
    assert len(app.cards) == 3


def test_a_question_turns_grey_when_it_is_answered_at_the_desk_even_after_a_restart(box, app, mod, card):
    box.settle()
    box.kill_server()
    mod.wait_until_known()
    append(box.transcript, user("yes"))
    mod.begin_turn()
    until(lambda: card.patches)
    assert card["card"]["header"]["template"] == "grey"


@pytest.mark.parametrize("busy_with", ["turn", "dialog"])
def test_a_reply_waits_for_a_dialog_and_with_an_older_client_for_the_turn(box, app, busy_with):
    mod = Mod(box, mode=None if busy_with == "turn" else "default")
    mod.end_turn("Shall I push?")
    card = app.wait()
    mod.begin_turn() if busy_with == "turn" else mod.status("waiting", sessionId=SESSION)
    recalled, kept = app.say("recalled", card), app.say("kept", card)
    assert app.answers_to(kept)[0].startswith("Queued")
    app.recall(recalled)
    assert mod.prompts == []
    mod.end_turn()
    assert until(lambda: mod.prompts) == ["kept"]


def test_a_reply_that_claude_code_drops_is_told_and_never_forked(box, app, mod, card):
    mod.drop = "the session was stopped"
    told = app.ask("go", card).text
    assert "did not take it (the session was stopped)" in told
    assert "until someone types there" in told
    assert box.runs == []
    assert card.patches == 0


def test_after_clear_a_reply_to_an_older_card_goes_to_its_own_conversation_in_its_last_mode(box, app, mod, card):
    mod.mode = "plan"
    mod.report(about="mode")
    mod.session = "cleared"
    mod.status("idle", sessionId="cleared")
    assert box.reply_to(app, card)["arguments"] == ["-p", "--resume", SESSION, "--permission-mode", "plan"]
    assert mod.prompts == []


def test_the_bridge_starts_the_next_server_and_older_cards_take_replies(box, app, mod, card):
    box.settle()
    box.kill_server()
    until(lambda: len(app.links) == 2)
    mod.wait_until_known()
    app.say("go", card)
    assert until(lambda: mod.prompts) == ["go"]


def test_the_bridge_starts_no_server_that_was_stopped_but_finds_the_next(box, mod):
    box.server("stop")
    with pytest.raises(TimeoutError):
        until(box.status, 1)
    box.fire(box.turn("Done.") | {"session_id": "other"})
    mod.wait_until_known()


def test_the_bridge_leaves_with_its_reader(box):
    bridge = box.start(["python3", box.folder / "claude_notify.py", "--bridge"])
    bridge.stdin.write(b'{"hook_event_name": "ModBridge"}')
    bridge.stdin.close()
    assert b'"report"' in bridge.stdout.readline()
    bridge.stdout.close()
    assert bridge.wait(30) == 0


@pytest.mark.parametrize(
    ("text", "told", "order"),
    [
        ("/compact keep tests", "/compact has run", {"command": "compact", "args": "keep tests"}),
        ("/clear", "/clear has run", {"command": "clear", "args": ""}),
        ("、greet Li", None, {"command": "greet", "args": "Li"}),
        ("/etc/hosts is wrong", None, {"text": "`/etc/hosts` is wrong"}),
        ("/config", "panel", None),
        ("/radio", "panel", None),
        ("/nosuch", "has no /nosuch", None),
    ],
)
def test_commands(app, mod, card, text, told, order):
    if told:
        assert told in app.ask(text, card).text
    else:
        app.tell(text, card)
    given = [each for each in mod.orders if each["do"] in ("submit", "command")]
    assert [{key: each[key] for key in order} for each in given] == [order] * bool(order)


def test_stop_ends_the_turn_and_what_it_started_and_drops_the_queue(box, app, mod, card):
    append(box.transcript, result("old", toolUseResult={"backgroundTaskId": "from before"}), user("go"))
    cut_off = result("call", toolUseResult={"backgroundTaskId": "ours", "backgroundedByTurnAbort": True})
    append(box.transcript, assistant(tool("Bash", "call", command="make")), cut_off)
    mod.begin_turn()
    app.answers_to(queued := app.say("/greet", card))
    assert app.ask("/stop").text.startswith("Stopped: shop")
    assert [order.get("task") for order in mod.orders if order["do"] in ("abort", "stopTask")] == [None, "ours"]
    assert "/stop dropped it" in app.answers_to(queued, 2)[1]
    assert mod.prompts == []


def test_doctor_says_for_each_session_whether_replies_reach_it(box, mod):
    other = Desk(box)
    other.status("idle", sessionId="no-mod-1", cwd="/other")
    said = box.cli("doctor").stdout
    assert f"{SESSION[:8]}: replies reach its terminal" in said
    assert "other · no-mod-1: replies run in a fork" in said


def test_of_two_terminals_with_one_session_the_one_that_had_the_last_turn_gets_replies(box, app):
    first, second = Mod(box), Mod(box, mode="bypassPermissions")
    until(lambda: len(box.status()["bridges"]) == 2 and all(box.status()["bridges"]))
    for count, mod in enumerate([first, second, first]):
        mod.begin_turn()
        mod.end_turn(f"Shall I tag {count}?")
        app.tell(f"yes {count}", app.card_with(f"tag {count}"))
        mod.end_turn()
    assert first.prompts == ["yes 0", "yes 2"]
    assert second.prompts == ["yes 1"]
    first.close()
    until(lambda: len(box.status()["bridges"]) == 1)
    second.report()
    app.tell("go on", app.wait())
    assert second.prompts[-1] == "go on"


def test_a_reply_that_waits_inside_claude_code_at_a_stop_is_stopped_once_it_enters(box, app):
    mod = Mod(box)
    mod.end_turn("Shall I push?")
    mod.takes_prompts.clear()
    reply = app.say("delete it", app.wait())
    assert app.answers_to(reply)[0].startswith("Queued")
    assert "has not stopped" in app.answers_to(stop := app.say("/stop"))[0]
    mod.takes_prompts.set()
    assert app.answers_to(stop, 2)[1].startswith("Stopped")
    assert mod.orders[-1]["do"] == "abort"


def test_a_reply_that_is_queued_when_its_terminal_closes_resumes_the_same_session(box, app):
    mod = Mod(box, mode=None)
    mod.end_turn("Shall I push?")
    mod.begin_turn()
    assert app.ask("go", app.wait()).text.startswith("Queued")
    mod.status("idle", sessionId=SESSION)
    os.killpg(mod.bridge.pid, signal.SIGKILL)
    assert keeps_waiting(mod.process)
    mod.process.kill()
    mod.process.wait()
    assert until(lambda: box.runs)[0]["arguments"][:4] == ["-p", "--resume", SESSION, "--permission-mode"]
