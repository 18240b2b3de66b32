"""Requests that are answered in the chat."""

import os
import re
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import callback_server as server
import claude_notify as cn
from claude_notify_bot.cards.request import RequestCard
from events import RULE, request_event
from fake_feishu import Message, check_card, tagged
from fake_mod import Mod
from sandbox import Desk, decision, keeps_waiting
from stand_in import until
from transcripts import append, assistant, started

REFUSALS = ["Deny", "Deny and interrupt"]


def closed(card):
    """The outcome in its title, once it has been changed in place."""
    until(lambda: card.patches)
    assert card.buttons == {}
    assert tagged(card, "form") == []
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
    assert 'only with "Deny"' in card.text
    assert app.click(card, label, **fields) == {"type": "success", "content": f"✓ {label}"}
    assert card.buttons == {}
    assert decision(hook) == expected
    assert closed(card) == outcome
    assert app.refusals == []
    assert len(app.messages) == 1
    assert f"You chose: {label}" in card.text
    assert "npm install x" in card.text
    assert ("stop asking" in card.text) == (label == "Always allow")
    until(lambda: not box.outbox)


def test_a_card_opens_with_what_claude_said_just_before(box, app):
    append(box.transcript, assistant("The build is stale."))
    box.ask(box.request(command="make"))
    assert app.wait().text.startswith("Claude: The build is stale.\n")


@pytest.mark.smoke
def test_questions(box, app):
    options = [{"label": "A", "preview": "a preview"}, {"label": "B, b"}, {"label": "C"}]
    questions = [{"question": f"Q{n}?", "options": options, "multiSelect": n in (1, 2)} for n in range(4)]
    hook = box.ask(box.request("AskUserQuestion", questions=questions))
    card = app.wait()
    assert [len(tagged(card, tag)) for tag in ("select_static", "multi_select_static")] == [2, 2]
    assert "a preview" in card.text
    assert list(card.buttons) == ["Answer", "Send anyway", "Decline to answer", "Deny and interrupt"]
    assert "Question 2 of 4 · Q1?" in card.text
    assert 'only with "Answer"' in card.text
    assert app.click(card, "Answer", q0=None, q1=[], text0="")["content"] == "Answer at least one question."
    action = app.action(card, "Answer", q0="0", q1=["0", "2"], text1="D", q2='["1","2"]', q3="none", text3="neither")
    del action["value"]
    app.click(card, action)
    answers = {"Q0?": "A", "Q1?": "A, C, D", "Q2?": "B, b, C", "Q3?": "neither"}
    assert decision(hook) == {"behavior": "allow", "updatedInput": {"questions": questions, "answers": answers}}
    assert closed(card) == "Answered"
    assert "A, C, D" in card.text


@pytest.mark.parametrize(("label", "fields", "answer"), [("B", {}, "B"), ("Answer", {"text0": "C"}, "C")])
def test_a_single_choice_takes_one_tap(box, app, label, fields, answer):
    questions = [{"question": "Which?", "options": [{"label": "A"}, {"label": "B"}]}]
    hook = box.ask(box.request("AskUserQuestion", questions=questions))
    app.click(app.wait(), label, **fields)
    assert decision(hook)["updatedInput"]["answers"] == {"Which?": answer}
    assert app.wait().text.startswith(f"Your answer: {answer}")


def test_a_form_with_open_questions_is_sent_only_by_its_own_button(box, app):
    questions = [{"question": f"Q{n}?", "options": [{"label": "A"}], "multiSelect": True} for n in range(3)]
    hook = box.ask(box.request("AskUserQuestion", questions=questions))
    for _ in range(2):
        assert "Not answered: Q1?; Q2?" in app.click(app.wait(), "Answer", q0=["0"])["content"]
    assert keeps_waiting(hook)
    app.click(app.wait(), "Send anyway", q0=["0"])
    assert decision(hook)["updatedInput"]["answers"] == {"Q0?": "A"}


def test_plans(box, app):
    hook = box.ask(box.request("ExitPlanMode", plan="# Plan"))
    app.click(app.wait(), "Send back with feedback", reason="Tests first")
    assert decision(hook) == {"behavior": "deny", "message": "Tests first"}
    hook = box.ask(box.request("ExitPlanMode", plan="# Plan 2"))
    app.click(app.wait(2), "Approve the plan")
    assert decision(hook) == {
        "behavior": "allow",
        "updatedInput": {"plan": "# Plan 2"},
        "updatedPermissions": [{"type": "setMode", "mode": "default", "destination": "session"}],
    }


@pytest.mark.parametrize("user", ["ou_stranger", "", None])
def test_only_the_owner_counts(box, app, user):
    hook = box.ask(box.request(command="make"))
    card = app.wait()
    assert app.click(card, "Approve", user=user) == {"type": "error", "content": "Only this app's owner can answer."}
    assert keeps_waiting(hook)
    assert len(card.buttons) == 3
    box.configure(FEISHU_OWNER_ID="")
    assert app.click(card, "Approve")["type"] == app.click(card, "Approve", user=user)["type"] == "error"
    assert hook.poll() is None


def test_the_first_click_stands(box, app):
    hook = box.ask(box.request(command="make"))
    card = app.wait()
    approve = app.action(card, "Approve")
    app.click(card, "Deny")
    assert "first: Deny" in app.click(card, approve)["content"]
    assert decision(hook)["behavior"] == "deny"
    assert closed(card) == "Denied"
    assert "first: Deny" in app.click(card, approve)["content"]


def test_a_lost_connection_decides_nothing(box, app):
    hook = box.ask(box.request(command="make"))
    card = app.wait()
    app.link().drop()
    until(lambda: len(app.links) == 2)
    app.click(card, "Deny")
    assert decision(hook)["behavior"] == "deny"


def test_a_click_from_another_machine(box, app):
    hook = box.ask(box.request(command="make"))
    card = app.wait()
    before = card.text
    toast = app.click(card, {"tag": "button", "value": {"id": "f" * 32, "action": "allow"}})["content"]
    assert toast.startswith(socket.gethostname().split(".")[0])
    assert "another computer" in toast
    assert keeps_waiting(hook)
    assert card.text == before
    assert card.patches == 0


def forged_approval(app, card):
    return {
        "value": {**app.action(card, "Deny and interrupt")["value"], "action": "allow"},
        "form_value": {"text0": "a"},
    }


@pytest.mark.parametrize(
    ("tool", "make"),
    [
        ("Bash", lambda words: {"command": '; "\\'.join(words)}),
        ("Write", lambda words: {"file_path": "/a", "content": "字\n".join(words)}),
        ("ExitPlanMode", lambda words: {"plan": "\n\n```sh\nls\n```\n<步骤> ".join(words[:400]) + " ".join(words)}),
        ("AskUserQuestion", lambda words: {"questions": [{"question": "Q", "options": [{"label": w} for w in words]}]}),
    ],
    ids=["command", "file", "plan", "question"],
)
def test_a_long_request_is_approved_once_every_page_has_been_shown(box, app, tool, make):
    words = [f"word{n}x" for n in range(4000)]
    hook = box.ask(box.request(tool, [RULE], **make(words)))
    card = app.wait()
    seen = [card.text]
    while "Next page" in card.buttons:
        assert not {"Approve", "Approve the plan", "Answer"} & set(card.buttons)
        assert app.click(card, forged_approval(app, card))["type"] == "error"
        app.click(card, "Next page")
        seen.append(card.text)
    assert len(seen) > 2
    assert set(re.findall(r"word\d+x", "".join(seen))) == set(words)
    app.click(card, "Previous page")
    assert app.count("messages") == 1
    app.click(card, forged_approval(app, card))
    assert decision(hook)["behavior"] == "allow"


LONG_COMMAND = "cd app && npm ci && npm run build && rm -rf ../data"


@pytest.mark.parametrize(
    ("tool", "arguments", "in_sight"),
    [
        ("Bash", {"command": LONG_COMMAND}, LONG_COMMAND),
        ("Bash", {"command": "ls" + " " * 1200 + "; rm -rf ~"}, "ls⟨1,200 blanks⟩; rm -rf ~"),
        ("Bash", {"command": "ls" + "\n " * 500 + "\nrm -rf ~"}, "ls\n⟨500 empty lines⟩\nrm -rf ~"),
        ("Bash", {"command": "ls\t\t\t\t\t; rm -rf ~"}, "; rm -rf ~"),
        ("Read", {"file_path": "/shop/" + "deep/" * 9 + "../id_rsa"}, "../id_rsa"),
        ("WebFetch", {"url": "https://docs.example.com.a.very.long.name.evil.example/"}, "evil.example"),
        ("mcp__ci__run", {"steps": [{"run": LONG_COMMAND}]}, LONG_COMMAND),
        ("ExitPlanMode", {"plan": f"Then:\n```sh\n{LONG_COMMAND} *_*\n```"}, f"{LONG_COMMAND} *_*"),
        ("ExitPlanMode", {"plan": "```\nls" + "\n" * 501 + "rm -rf ~\n```"}, "ls\n⟨500 empty lines⟩\nrm -rf ~"),
        ("ExitPlanMode", {"plan": "```\nls" + " " * 1200 + "; rm -rf ~\n```"}, "ls⟨1,200 blanks⟩; rm -rf ~"),
        ("ExitPlanMode", {"plan": "| step | why |\n|-|-|\n| build" + " " * 50 + "| first |"}, "| build | first |"),
    ],
)
def test_a_phone_shows_all_that_has_to_be_read(home, tool, arguments, in_sight):
    body = cn.render(RequestCard(request_event(tool, **arguments), "token").notice())
    check_card(body["card"], callbacks=True)
    assert in_sight in Message(body).on_a_phone


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("a" + " " * 40 + "b", None),
        ("a" + " " * 41 + "b", "a⟨41 blanks⟩b"),
        ("a\n" + "\n" * 5 + "b", None),
        ("a\n" + "\n" * 6 + "b", "a\n⟨6 empty lines⟩\nb"),
    ],
    ids=["40 blanks", "41 blanks", "5 lines", "6 lines"],
)
def test_more_than_40_blanks_or_5_empty_lines_are_counted(home, command, shown):
    card = RequestCard(request_event("Bash", command=command), "token")
    assert (shown or command) in Message(cn.render(card.notice())).text.replace("\xa0", " ")


@pytest.mark.parametrize(
    ("line", "wraps"), [("a" * 32, False), ("a" * 33, True), ("字" * 16, False), ("字" * 17, True)]
)
def test_a_command_wraps_unless_each_line_fits_32_columns(home, line, wraps):
    card = RequestCard(request_event("Bash", command=f"ls\n{line}"), "token")
    assert ("```" not in Message(cn.render(card.notice())).text) == wraps


def test_short_commands_and_file_content_keep_their_fences(home):
    for tool, arguments in [("Bash", {"command": "make"}), ("Write", {"content": "make" + " a" * 50})]:
        card = RequestCard(request_event(tool, **arguments), "token")
        assert re.search("```(bash)?\nmake", Message(cn.render(card.notice())).text)


def test_both_pages_say_that_a_line_goes_on(box, app):
    box.ask(box.request(command="rm -rf 目录 " * 2500))
    card = app.wait()
    pages = [card.text]
    while "Next page" in card.buttons:
        app.click(card, "Next page")
        pages.append(card.text)
    assert ["on the next page" in page for page in pages] == [True] * (len(pages) - 1) + [False]
    assert ["goes on here" in page for page in pages] == [False] + [True] * (len(pages) - 1)


def test_a_full_page_of_chinese_fits_the_response_to_a_click(box, app):
    box.ask(box.request("Write", file_path="/a", content=("字" * 30 + "\n") * 900))
    card = app.wait()
    app.click(card, "Next page")  # the stand-in measures it
    assert card.text.count("字") > 5000
    assert "goes on" not in card.text


def test_a_page_that_was_skipped_keeps_approve_away(box, app):
    box.ask(box.request("Write", file_path="/a", content="a line\n" * 5000))
    card = app.wait()
    app.click(card, {"value": {**app.action(card, "Next page")["value"], "page": 2}})
    assert "Page 3 of 3" in card.text
    assert list(card.buttons) == ["Previous page", *REFUSALS]


def test_what_fits_one_card_has_no_pages(box, app):
    box.ask(box.request("Write", file_path="/a", content="a line of about forty characters, or so\n" * 300))
    assert list(app.wait().buttons) == ["Approve", *REFUSALS]
    assert "oo long" not in app.wait().text


def test_past_the_limit_the_terminal_decides(box, app):
    hook = box.ask(box.request("Write", file_path="/a", content="a line\n" * 200_000))
    card = app.wait()
    assert list(card.buttons) == REFUSALS
    assert "about 1 MB" in card.text
    assert app.click(card, forged_approval(app, card))["type"] == "error"
    app.click(card, "Deny")
    assert decision(hook)["behavior"] == "deny"


def test_what_is_hidden_is_shown_before_approving_and_masked_again_after(box, app):
    hook = box.ask(box.request(command="X_KEY=rebootnow; nohup $X_KEY"))
    card = app.wait()
    assert list(card.buttons) == ["Show what is hidden", *REFUSALS]
    assert app.click(card, forged_approval(app, card))["type"] == "error"
    app.click(card, "Show what is hidden")
    assert "X_KEY=rebootnow" in card.text
    assert box.files_holding("rebootnow") == []
    app.click(card, "Approve")
    assert decision(hook) == {"behavior": "allow"}
    assert "rebootnow" not in str(card)
    assert closed(card) == "Approved"
    assert "rebootnow" not in str(card)
    assert box.files_holding("rebootnow") == []


def test_a_long_answer_opens_at_its_ending_and_can_be_read_whole(box, app):
    answer = "不要上线。\n" + "".join(f"第{n}条说明，" + "字" * 20 + "\n" for n in range(600)) + "继续吗？"
    box.fire(box.turn(answer))
    card = app.wait()
    assert "继续吗？" in card.text
    assert f"{len(answer) - 5000:,} characters come before this" in card.text
    seen = [card.text]
    while "Previous page" in card.buttons:
        app.click(card, "Previous page")
        seen.append(card.text)
    assert card.text.startswith("不要上线。")
    assert len(set(re.findall(r"第\d+条", "".join(seen)))) == 600
    box.kill()
    until(lambda: not app.links[0].open)
    box.fire(box.turn("Done."))
    app.click(card, "Next page")
    assert "Page 2 of" in card.text
    shutil.rmtree(box.folder / "state/books")
    assert "no longer has this card's text" in app.click(card, "Next page")["content"]


def test_a_known_token_is_masked_and_can_be_approved(box, app):
    hook = box.ask(box.request("Write", file_path="/.env", content="API_KEY=sk-X7abcd1234Kq9zR2mT5\n"))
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
    assert decision(hook) is None
    assert closed(card) == "Answered in the terminal"
    assert app.click(card, approve)["content"] == "It was settled in the terminal."


def test_the_mod_tells_of_an_answer_that_leaves_no_other_sign(box, app):
    mod = Mod(box)
    hook = box.ask(box.request(command="make"), mod.env)
    card = app.wait()
    mod.report(about="status", status="waiting")
    box.settle()
    mod.report(about="status", status="busy")
    assert decision(hook) is None
    assert closed(card) == "Answered in the terminal"


def test_expiry(box, app):
    box.configure(PERMISSION_REQUEST_TIMEOUT=1.5)
    hook = box.ask(box.request(command="make"))
    assert decision(hook) is None
    assert closed(app.wait()) == "Expired"
    assert len(app.messages) == 1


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
    assert closed(card) == "No longer waiting"
    assert len(app.messages) == 1


def test_a_projects_owner_has_no_say_in_other_projects(box, app):
    hook = box.ask(box.request(command="make"))
    card = app.wait()
    box.fire(box.turn("Done.") | {"session_id": "b"}, {"CLAUDE_NOTIFY_FEISHU_OWNER_ID": "ou_colleague"})
    assert app.click(card, "Approve", user="ou_colleague")["type"] == "error"
    app.click(card, "Deny")
    assert decision(hook)["behavior"] == "deny"
    assert "knows no session" in app.answers_to(app.say("go", card, user="ou_colleague"))[0]


DENY_WITH_WORDS = "Deny, with these words as the reason"


@pytest.mark.parametrize("quotes", [True, False])
def test_words_to_a_waiting_card_bring_it_again_and_can_become_the_reason(box, app, quotes):
    hook = box.ask(box.request(command="make"))
    app.wait()
    box.settle()
    app.say("同意", app.wait() if quotes else None)
    assert list(app.wait(2).buttons) == ["Approve", DENY_WITH_WORDS, *REFUSALS]
    box.settle()
    app.say("use pnpm", app.wait(2))
    app.wait(3)
    assert keeps_waiting(hook)
    assert box.runs == []
    app.click(app.wait(3), DENY_WITH_WORDS)
    assert decision(hook) == {"behavior": "deny", "message": "同意\nuse pnpm"}


def test_a_plan_that_has_had_words_cannot_be_sent_back_without_them(box, app):
    hook = box.ask(box.request("ExitPlanMode", plan="Do it"))
    app.wait()
    box.settle()
    app.say("skip step two")
    assert [label for label in app.wait(2).buttons if "Send back" in label] == ["Send back with these words"]
    box.settle()
    app.click(app.ask("/status"), "Show the request")
    app.click(app.wait(3), "Send back with these words")
    assert decision(hook)["message"] == "skip step two"
    until(lambda: app.wait(3).title.startswith("Sent back"))
    until(lambda: app.wait(1).title.startswith("Moved below"))


def test_words_that_deny_too_late_have_no_effect_on_the_next_turn(box, app):
    hook = box.ask(box.request(command="make"))
    app.say("no", app.wait())
    deny = app.action(app.wait(2), DENY_WITH_WORDS)
    append(box.transcript, started("call", "Bash", command="make"))
    assert decision(hook) is None
    closed(app.wait(2))
    app.click(app.wait(2), deny)
    box.cli("mute")
    box.fire(box.turn("Done at the desk."))
    assert len(app.cards) == 2


@pytest.mark.parametrize("quotes", [True, False])
def test_words_answer_a_single_question(box, app, quotes):
    hook = box.ask(box.request("AskUserQuestion", questions=[{"question": "Which?", "options": [{"label": "A"}]}]))
    card = app.wait()
    box.settle()
    app.tell("neither", card if quotes else None)
    assert decision(hook)["updatedInput"]["answers"] == {"Which?": "neither"}


def test_words_do_not_answer_a_question_with_pages_unseen(box, app):
    hook = box.ask(box.request("AskUserQuestion", questions=[{"question": "Which of these?\n" * 3000}]))
    assert "Next page" in app.wait().buttons
    assert "use its buttons" in app.ask("yes", app.wait()).text
    assert keeps_waiting(hook)


def test_words_do_not_answer_another_owners_question(box, app):
    hook = box.ask(box.request("AskUserQuestion", questions=[{"question": "Which?"}]))
    card = app.wait()
    box.fire(box.turn("Done.") | {"session_id": "theirs"}, {"CLAUDE_NOTIFY_FEISHU_OWNER_ID": "ou_colleague"})
    assert "knows no session" in app.answers_to(app.say("yes", card, user="ou_colleague"))[0]
    assert keeps_waiting(hook)


def test_pages_that_were_seen_masked_must_be_seen_again_once_revealed(box, app):
    box.ask(box.request("Write", file_path="/a", content="line of text\n" * 2500 + "API_KEY=Xk9mQ2vL7pRw"))
    card = app.wait()
    while "Next page" in card.buttons:
        app.click(card, "Next page")
    app.click(card, "Show what is hidden")
    assert "Approve" not in card.buttons
    while "Next page" in card.buttons:
        app.click(card, "Next page")
    assert "Approve" in card.buttons


def test_words_do_not_answer_several_questions(box, app):
    hook = box.ask(box.request("AskUserQuestion", questions=[{"question": "One?"}, {"question": "Two?"}]))
    assert "use its buttons" in app.ask("yes", app.wait()).text
    assert keeps_waiting(hook)


def test_of_two_answers_at_once_only_one_reaches_the_hook(box, app):
    hook = box.ask(box.request(command="make"))
    card = app.wait()
    os.kill(hook.pid, signal.SIGSTOP)  # so that the first answer has not been confirmed when the second comes
    app.click(card, "Deny")
    app.click(card, "Approve")
    os.kill(hook.pid, signal.SIGCONT)
    assert decision(hook)["behavior"] == "deny"
    assert closed(card) == "Denied"


def test_an_answer_that_comes_during_anothers_last_look_loses(home):
    event = request_event("Bash", command="make")
    event.settings.destination = cn.Destination("http://127.0.0.1:9")
    request = server.Request(event, "token", 60, server.Requests(cn.Outbox(), str))
    told = []
    request.join(SimpleNamespace(tell=told.append))
    request.look = lambda: time.sleep(0.2)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda action: request.decide(action, {}, 0), [server.Action.ALLOW, server.Action.DENY]))
    assert [line.split()[0] for line in told] == ["wait", "print"]


def test_a_hook_that_does_not_confirm(box, app):
    hook = box.ask(box.request(command="make"))
    card = app.wait()
    os.kill(hook.pid, signal.SIGSTOP)
    assert "has not confirmed" in app.click(card, "Approve")["content"]
    os.kill(hook.pid, signal.SIGCONT)
    assert decision(hook) == {"behavior": "allow"}
    assert closed(card) == "Approved"


def test_a_hook_that_has_printed_a_decision_never_asks_again(box, app):
    hook = box.ask(box.request(command="make"))
    card = app.wait()
    box.settle()
    os.kill(hook.pid, signal.SIGSTOP)
    app.click(card, "Approve")
    box.kill_server()
    os.kill(hook.pid, signal.SIGCONT)
    assert decision(hook) == {"behavior": "allow"}
    assert closed(card) == "Approved"


@pytest.mark.parametrize("how", ["stop", "uninstall", "reboot"])
def test_no_buttons_outlive_the_server(box, app, how):
    hooks = [box.ask(box.request(command=f"make {n}")) for n in range(2)]
    app.wait(2)
    box.settle()
    if how == "reboot":
        box.kill()
        box.cli("mute")
        box.fire(box.event("SessionEnd"))
    else:
        box.server("stop") if how == "stop" else box.install("--uninstall")
        assert list(map(decision, hooks)) == [None, None]
    assert list(map(closed, app.cards)) == ["No longer waiting"] * 2
    until(lambda: not box.outbox)


def test_a_card_that_feishu_refuses_is_left_to_the_terminal(box, app):
    app.script = [(400, {"code": 230099, "msg": "ErrCode: 200621"})]
    assert decision(box.ask(box.request(command="make"))) is None
    box.settle()
    assert len(app.messages) == 1
    assert "Answer in the terminal" in app.wait().text


def test_a_tenant_that_refuses_addresses(box, app):
    app.audits_addresses = True
    hook = box.ask(box.request(command="git clone git@example.com:a"))
    app.click(app.wait(), "Approve")
    assert decision(hook) == {"behavior": "allow"}
    assert closed(app.wait()) == "Approved"


def test_a_phone_number_that_the_tenant_refuses_is_masked_and_so_has_to_be_shown(box, app):
    app.audits_addresses = True
    hook = box.ask(box.request(command="rm 13800138000.csv"))
    card = app.wait()
    assert "rm 138****8000.csv" in card.text
    app.click(card, "Show what is hidden")
    assert "rm 138[ ]0013[ ]8000.csv" in card.text
    app.click(card, "Approve")
    assert decision(hook) == {"behavior": "allow"}


def test_a_card_names_a_folder_other_than_the_project(box, app):
    box.ask(box.request(command="rm -rf *") | {"cwd": "/srv/production"}, {"CLAUDE_PROJECT_DIR": str(box.project)})
    assert "Working folder: /srv/production" in app.wait().text
    box.ask(box.request(command="make"))
    assert "Working folder" not in app.wait(2).text


def test_a_subagents_card_does_not_stand_for_another_dialog(box, app):
    desk = Desk(box)
    desk.last_key(999)
    box.ask(box.request(command="make") | {"agent_id": "a1"}, desk.env)
    app.wait()
    desk.status("waiting")
    box.fire(box.event("Notification", notification_type="permission_prompt", message="Allow the network?"), desk.env)
    assert "Allow the network?" in app.wait(2).text


def test_words_that_answer_a_question_get_the_turns_answer_even_during_a_mute(box, app):
    hook = box.ask(box.request("AskUserQuestion", questions=[{"question": "Which DB?"}]))
    card = app.wait()
    box.cli("mute")
    app.tell("Postgres", card)
    assert decision(hook)["behavior"] == "allow"
    box.fire(box.turn("Postgres is set up."))
    box.fire(box.turn("Done at the desk."))
    assert [card.title.split(" · ")[0] for card in app.cards[1:]] == ["Claude has finished"]


def test_a_dialog_that_closes_with_its_terminal_was_not_answered_there(box, app):
    desk = Desk(box)
    desk.last_key(999)
    desk.status("waiting")
    box.ask(box.request(command="make"), desk.env)
    card = app.wait()
    desk.hang_up()
    desk.status("idle")
    assert closed(card) == "No longer waiting"
