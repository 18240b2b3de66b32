"""Requests that are answered in the chat."""

import os
import signal
import socket

import pytest

from fake_feishu import tagged
from sandbox import Desk, decision
from stand_in import until
from test_permission import RULE, keeps_waiting
from transcripts import append, started

REFUSALS = ["Deny", "Deny and interrupt"]


@pytest.fixture
def box(chat_box, app):
    yield chat_box
    assert "error" not in chat_box.log


def closed(card):
    """The outcome in its title, once it has been changed in place."""
    until(lambda: card.patches)
    assert (card.buttons, tagged(card, "form")) == ({}, [])
    return card.title.split(" · ")[0]


@pytest.mark.parametrize(
    ("label", "fields", "expected", "outcome"),
    [
        ("Approve", {}, {"behavior": "allow"}, "Approved"),
        ("Always allow", {}, {"behavior": "allow", "updatedPermissions": [RULE]}, "Approved"),
        ("Deny", {"reason": "用 pnpm"}, {"behavior": "deny", "message": "用 pnpm"}, "Denied"),
        ("Deny", {"reason": None}, {"behavior": "deny", "message": "The user declined this from Feishu."}, "Denied"),
        (
            "Deny and interrupt",
            {},
            {"behavior": "deny", "message": "The user stopped this from Feishu.", "interrupt": True},
            "Denied",
        ),
    ],
)
def test_the_four_buttons(box, app, label, fields, expected, outcome):
    hook = box.ask(box.request(suggestions=[RULE], command="npm install x"))
    card = app.wait()
    assert list(card.buttons) == ["Approve", "Always allow", *REFUSALS]
    assert "stop asking about Bash(npm install *)" in card.text
    assert app.click(card, label, **fields) == {"type": "success", "content": f"✓ {label}"}
    assert card.buttons == {}
    assert decision(hook) == expected
    assert (closed(card), app.refusals, len(app.messages)) == (outcome, [], 1)
    assert f"You chose: {label}" in card.text
    assert "npm install x" in card.text
    assert ("stop asking" in card.text) == (label == "Always allow")
    until(lambda: not box.outbox)


def test_questions(box, app):
    options = [{"label": "A", "preview": "a preview"}, {"label": "B, b"}, {"label": "C"}]
    questions = [{"question": f"Q{n}?", "options": options, "multiSelect": n in (1, 2)} for n in range(4)]
    hook = box.ask(box.request("AskUserQuestion", questions=questions))
    card = app.wait()
    assert [len(tagged(card, tag)) for tag in ("select_static", "multi_select_static")] == [2, 2]
    assert "a preview" in card.text
    assert app.click(card, "Answer", q0=None, q1=[], text0="")["content"] == "Answer at least one question."
    action = app.action(card, "Answer", q0="0", q1=["0", "2"], text1="D", q2='["1","2"]', q3="1", text3="neither")
    del action["value"]
    app.click(card, action)
    answers = {"Q0?": "A", "Q1?": "A, C, D", "Q2?": "B, b, C", "Q3?": "neither"}
    assert decision(hook) == {"behavior": "allow", "updatedInput": {"questions": questions, "answers": answers}}
    assert (closed(card), "A, C, D" in card.text) == ("Answered", True)


def test_plans(box, app):
    hook = box.ask(box.request("ExitPlanMode", plan="# Plan"))
    app.click(app.wait(), "Send back with feedback", reason="Tests first")
    assert decision(hook) == {"behavior": "deny", "message": "Tests first"}
    hook = box.ask(box.request("ExitPlanMode", plan="# Plan 2"))
    app.click(app.wait(2), "Approve the plan")
    assert decision(hook) == {"behavior": "allow", "updatedInput": {"plan": "# Plan 2"}}


@pytest.mark.parametrize("user", ["ou_stranger", "", None])
def test_only_the_owner_counts(box, app, user):
    hook = box.ask(box.request(command="make"))
    card = app.wait()
    assert app.click(card, "Approve", user=user) == {"type": "error", "content": "Only this app's owner can answer."}
    assert (keeps_waiting(hook), len(card.buttons)) == (True, 3)
    box.configure(FEISHU_OWNER_ID="")
    assert app.click(card, "Approve")["type"] == app.click(card, "Approve", user=user)["type"] == "error"
    assert hook.poll() is None


def test_the_first_click_stands(box, app):
    hook = box.ask(box.request(command="make"))
    card = app.wait()
    approve = app.action(card, "Approve")
    app.click(card, "Deny")
    assert "first: Deny" in app.click(card, approve)["content"]
    assert (decision(hook)["behavior"], closed(card)) == ("deny", "Denied")
    assert "first: Deny" in app.click(card, approve)["content"]


def test_a_click_from_another_machine(box, app):
    hook = box.ask(box.request(command="make"))
    card = app.wait()
    before = card.text
    toast = app.click(card, {"tag": "button", "value": {"id": "f" * 32, "action": "allow"}})["content"]
    assert toast.startswith(socket.gethostname().split(".")[0])
    assert "another computer" in toast
    assert (keeps_waiting(hook), card.text, card.patches) == (True, before, 0)


@pytest.mark.parametrize(
    ("tool", "arguments", "why"),
    [
        ("Bash", {"command": "echo a; " * 4000 + "rm -rf ~"}, "Too long"),
        ("Bash", {"command": 'echo "' + '"\\' * 4500}, "Too long"),
        ("Write", {"file_path": "/a", "content": "字" * 7000}, "Too long"),
        ("ExitPlanMode", {"plan": "A step.\n" * 4000}, "Too long"),
        ("AskUserQuestion", {"questions": [{"question": "Q", "options": [{"label": "A"}] * 200}]}, "Too long"),
        ("Write", {"file_path": "/Makefile", "content": "all:\n\tTOKEN=abcdef;./evil"}, "might be code"),
        (
            "Write",
            {"file_path": "/a.py", "content": "#-----BEGIN PRIVATE KEY-----\nevil()\n#-----END PRIVATE KEY-----"},
            "might be code",
        ),
    ],
)
def test_what_is_not_shown_whole_can_only_be_denied(box, app, tool, arguments, why):
    hook = box.ask(box.request(tool, [RULE], **arguments))
    card = app.wait()
    assert (len(card.buttons), list(card.buttons)[1], app.refusals) == (2, "Deny and interrupt", [])
    assert why in card.text
    assert "only be denied" in card.text
    for approval in ("allow", "always"):
        forged = {"value": {**app.action(card, REFUSALS[1])["value"], "action": approval}, "form_value": {"q0": "0"}}
        assert app.click(card, forged)["type"] == "error"
    app.click(card, REFUSALS[1])
    assert (decision(hook)["behavior"], closed(card)) == ("deny", "Denied")


def test_a_plain_secret_is_masked_and_can_be_approved(box, app):
    hook = box.ask(box.request("Write", file_path="/.env", content="API_KEY=abcd1234efgh5678\n"))
    assert "abcd1234" not in str(app.wait())
    app.click(app.wait(), "Approve")
    assert decision(hook) == {"behavior": "allow"}


def test_an_answer_in_the_terminal(box, app):
    desk = Desk(box)
    desk.last_key(999)
    hook = box.ask(box.request(command="make"), desk.env)
    card = app.wait()
    approve = app.action(card, "Approve")
    append(box.transcript, started("call", "Bash", command="make"))
    assert (decision(hook), closed(card)) == (None, "Answered in the terminal")
    assert app.click(card, approve)["content"] == "It was settled in the terminal."


def test_expiry(box, app):
    box.configure(PERMISSION_REQUEST_TIMEOUT=2)
    hook = box.ask(box.request(command="make"))
    assert (decision(hook), closed(app.wait()), len(app.messages)) == (None, "Expired", 1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_hook_that_is_killed_while_its_card_is_on_the_way(box, app, number):
    app.stalled = True
    hook = box.ask(box.request(command="make"))
    card = app.wait()
    hook.send_signal(number)
    hook.wait()
    app.stalled = False
    assert closed(card) == "No longer waiting"


def test_a_card_whose_id_was_lost_on_the_way_is_closed_too(box, app):
    app.unanswered = 1
    hook = box.ask(box.request(command="make"))
    card = app.wait()
    hook.kill()
    assert (closed(card), len(app.messages)) == ("No longer waiting", 1)


def test_a_card_that_cannot_be_changed_is_given_up_and_closed_by_a_click(box, app):
    hook = box.ask(box.request(command="make"))
    card = app.wait()
    app.script = [(400, {"code": 230001, "msg": "no"})] * 2
    hook.kill()
    until(lambda: "may still show its buttons" in box.log)
    assert (app.click(card, "Approve")["type"], card.buttons, box.outbox) == ("warning", {}, [])


def test_a_projects_owner_has_no_say_in_other_projects(box, app):
    hook = box.ask(box.request(command="make"))
    card = app.wait()
    box.fire(box.turn("Done.") | {"session_id": "b"}, {"CLAUDE_NOTIFY_FEISHU_OWNER_ID": "ou_colleague"})
    assert app.click(card, "Approve", user="ou_colleague")["type"] == "error"
    app.click(card, "Deny")
    assert decision(hook)["behavior"] == "deny"
    assert "knows no session" in app.answers_to(app.say("go", card, user="ou_colleague"))[0]


def test_words_to_a_waiting_card_decide_nothing(box, app):
    hook = box.ask(box.request(command="make"))
    until(lambda: "sent (permission" in box.log)
    assert "use its buttons" in app.answers_to(app.say("yes", app.wait()))[0]
    assert (keeps_waiting(hook), box.runs) == (True, [])


def test_a_hook_that_does_not_confirm(box, app):
    hook = box.ask(box.request(command="make"))
    card = app.wait()
    os.kill(hook.pid, signal.SIGSTOP)
    assert "has not confirmed" in app.click(card, "Approve")["content"]
    os.kill(hook.pid, signal.SIGCONT)
    assert (decision(hook), closed(card)) == ({"behavior": "allow"}, "Approved")


@pytest.mark.parametrize("how", ["stop", "uninstall", "kill", "reboot"])
def test_no_buttons_outlive_the_server(box, app, how):
    hooks = [box.ask(box.request(command=f"make {n}")) for n in range(2)]
    until(lambda: box.log.count("sent (permission") == 2)
    if how == "reboot":
        for hook in hooks:
            hook.kill()
            os.kill(box.processes("--on-demand")[0], signal.SIGSTOP)
        box.kill()
        box.cli("mute")
        box.fire(box.event("SessionEnd"))
    else:
        ends = {"stop": box.server, "uninstall": lambda _: box.install("--uninstall")}
        ends.get(how, lambda _: box.kill("--on-demand"))(how)
        assert list(map(decision, hooks)) == [None, None]
    assert list(map(closed, app.cards)) == ["No longer waiting"] * 2
    until(lambda: not box.outbox)


def test_a_card_that_feishu_refuses_is_left_to_the_terminal(box, app):
    app.script = [(400, {"code": 230099, "msg": "ErrCode: 200621"})]
    assert decision(box.ask(box.request(command="make"))) is None
    box.settle()
    assert (len(app.messages), "Answer in the terminal" in app.wait().text) == (1, True)


def test_a_tenant_that_refuses_addresses(box, app):
    app.audits_addresses = True
    hook = box.ask(box.request(command="git clone git@example.com:a"))
    until(lambda: "sent (permission" in box.log)
    app.click(app.wait(), "Approve")
    assert (decision(hook), closed(app.wait())) == ({"behavior": "allow"}, "Approved")
