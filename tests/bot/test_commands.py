"""/status, /stop, /new, /mute, /help, and messages that quote nothing."""

import json
import os
import re
import time

import pytest

from claude_notify_bot.commands import COMMANDS, command_in
from fake_app import ChatMessage
from fake_feishu import tagged
from fake_mod import Mod
from sandbox import HEADLESS, SESSION, Desk, decision, keeps_waiting
from stand_in import until
from transcripts import append, assistant, tool, user

pytestmark = pytest.mark.settings(NOTIFY_DELAY=0)


def speak(box, name, answer, env=HEADLESS, **fields):
    """A turn of the session `name`, which is also its title."""
    box.transcript = box.transcript.with_name(f"{name}.jsonl")
    append(box.transcript, {"type": "ai-title", "aiTitle": name})
    box.fire({**box.turn(answer), "session_id": name, "permission_mode": "default", **fields}, env)


def press_in_row(app, card, words, label):
    """The first such button below the row that holds the words."""
    nodes = tagged(card.elements)
    start = next(index for index, node in enumerate(nodes) if words in node.get("content", ""))
    button = next(node for node in nodes[start:] if node["tag"] == "button" and node["text"]["content"] == label)
    return app.click(card, {"value": button["behaviors"][0]["value"]})


# --- /status


@pytest.mark.smoke
def test_status_lists_every_live_session_and_those_that_wait_first(box, app):
    speak(box, "idle", "Done.", Desk(box).env)
    speak(box, "ended", "Done.")
    mod = Mod(box, "working", "acceptEdits")
    speak(box, "working", "Done.", mod.env)
    append(box.transcript, user("go"), assistant(tool("Bash", command="make")))
    mod.begin_turn()
    speak(box, "asking", "Go on?")
    speak(box, "approving", "Done.")
    box.ask(box.request("Write") | {"session_id": "approving"})
    app.wait(2)
    Desk(box).status("busy", sessionId="stranger", cwd="/elsewhere")
    box.cli("mute")
    card = app.ask("/status")
    rows = [re.sub(r" \d+s", "", line) for line in card.text.split("\n") if " · " in line]
    assert rows == [
        "shop · approving · waiting for an approval (Write) · manual mode",
        "shop · asking · waiting for a reply · manual mode",
        "elsewhere · stranger · working",
        "shop · working · working (Bash) · accept edits",
        "shop · idle · idle · manual mode",
    ]
    assert "Muted for another" in card.text
    assert [re.sub(r" \d+s", "", line) for line in box.cli("status").stdout.splitlines() if " · " in line] == rows
    press_in_row(app, card, "shop · working", "Stop")
    assert app.wait(3).text.startswith("Stopped: shop · working")
    press_in_row(app, card, "asking", "Show the answer")
    assert box.reply_to(app, app.wait(4))["session"] == "asking"


def test_status_says_for_how_long(box, app):
    box.fire(box.turn("Done."))
    Desk(box).status("busy", sessionId="slow", cwd="/shop", statusUpdatedAt=(time.time() - 3 * 3600) * 1000)
    assert "slow · working 3h" in app.ask("/status").text


def test_status_shows_progress_masked_and_refresh_costs_no_call(box, app):
    mod = Mod(box)
    speak(box, SESSION, "Done.", mod.env)
    box.fire(box.event("Notification", notification_type="elicitation_dialog"), mod.env)
    card = app.ask("/status")
    assert "waiting in a dialog" in card.text
    box.fire(box.event("StopFailure", error="overloaded"), mod.env)
    calls = app.count("messages")
    app.click(card, "Refresh")
    assert "failed" in card.text
    mod.begin_turn()
    call = assistant(tool("Bash", command="API_KEY=Zq8xZq8x make"), message={"usage": {"input_tokens": 50}})
    append(box.transcript, user("go"), assistant("With DB_PASSWORD=Zq8xZq8x now."), call)
    mod.report(usage={"context": {"window": 200}, "rateLimits": [{"kind": "five_hour", "percentUsed": 42}]})
    app.click(card, "Refresh")
    assert "▶ Bash API_KEY=*** make\nClaude: With DB_PASSWORD=*** now.\ncontext 25%, 5-hour limit 42%" in card.text
    mod.report(about="interrupt", reason="stop")
    mod.end_turn()
    app.click(card, "Refresh")
    assert "takes no reply until someone types there" in card.text
    assert app.count("messages") == calls


def test_status_brings_a_request_to_the_bottom_and_shows_what_is_undelivered(box, app):
    hook = box.ask(box.request(command="make"))
    old = app.wait()
    box.cli("mute")
    box.fire(box.turn() | {"session_id": "muted"})
    card = app.ask("/status")
    assert "not delivered yet: 1" in card.text
    app.click(card, "Show the request")
    new = app.wait(2)
    until(lambda: old.patches)
    assert old.buttons == {}
    app.click(new, "Approve")
    assert decision(hook) == {"behavior": "allow"}


def test_status_with_more_sessions_than_a_card_holds(box, app):
    box.fire(box.turn("Done."))
    for number in range(60):
        Desk(box).status("busy", sessionId=f"s{number}", cwd="/" + "项目" * 20)
    card = app.ask("/status")
    rows = card.text.count("working")
    while "Next page" in card.buttons:
        app.click(card, "Next page")
        rows += card.text.count("working")
    assert rows == 60


# --- /stop


def test_stop_overtakes_the_queue_of_a_run(box, app):
    speak(box, "one", "Go on?")
    box.reply_to(app, app.wait(), "HOLD")
    app.answers_to(queued := app.say("next", app.wait()))
    assert app.ask("/stop").text.startswith("Stopped")
    assert "Not run" in app.answers_to(queued, 2)[1]
    assert "No session is working" in until(lambda: "No session" in (told := app.ask("/stop").text) and told)
    assert box.reply_to(app, app.wait(), "again")["pid"] == box.runs[0]["pid"]
    assert [run["prompt"] for run in box.runs] == ["HOLD", "again"]


def test_stop_asks_which_of_several_and_never_signals_a_terminal(box, app):
    mod, desk = Mod(box, "with-mod"), Desk(box)
    speak(box, "without", "Go on?", desk.env)
    append(box.transcript, user("go"))
    desk.status("busy", sessionId="without")
    mod.begin_turn()
    assert "cannot be stopped from here" in app.ask("/stop", app.wait()).text
    offer = app.message_to(message := app.say("/stop"))
    assert sorted(offer.buttons) == ["shop · with-mod", "shop · without"]
    again = app.action(offer, "shop · without")
    app.click(offer, "shop · with-mod")
    assert app.answers_to(message, 2)[1].startswith("Stopped: shop · with-mod")
    assert "has been used" in app.click(offer, again)["content"]
    assert desk.process.poll() is None


# --- /new


@pytest.fixture
def blog(box, app):
    """A second project, with a gateway of its own. The first card is the shop's."""
    speak(box, "shop-1", "Go on?", permission_mode="bypassPermissions")
    (blog := box.root / "blog").mkdir()
    speak(box, "blog-1", "Done.", {**HEADLESS, "ANTHROPIC_BASE_URL": "http://blog.invalid"}, cwd=str(blog))
    return blog


def test_new_in_the_named_project_has_its_gateway_and_no_wider_permissions(box, app, blog):
    run = box.reply_to(app, app.wait(), "/new Blog fix the\ntitle")
    assert run["arguments"] == ["-p", "--session-id", run["session"]]
    assert run["cwd"] == str(blog)
    assert run["prompt"] == "fix the\ntitle"
    assert run["env"]["ANTHROPIC_BASE_URL"] == "http://blog.invalid"
    assert f"cd {blog} && claude --resume {run['session']}" in app.wait(2).text


def test_new_in_the_quoted_cards_project(box, app, blog):
    run = box.reply_to(app, app.wait(), "/new fix it")
    assert run["arguments"] == ["-p", "--session-id", run["session"]]
    assert run["cwd"] == str(box.project)


def test_new_takes_no_path_and_offers_the_recent_projects(box, app, blog):
    assert "/new [project]" in app.ask("/new blog").text
    offer = app.ask("/new /etc fix it")
    assert 'No project is named "/etc"' in offer.text
    assert [label.split("/")[1] for label in offer.buttons] == ["blog", "shop"]
    assert box.runs == []
    app.click(offer, next(iter(offer.buttons)))
    assert until(lambda: box.runs)[0]["cwd"] == str(blog)


@pytest.mark.parametrize(
    ("configured", "named"), [({}, "manual mode"), ({"defaultMode": "acceptEdits"}, "accept edits")]
)
def test_the_receipt_for_new_names_the_mode_of_a_plain_run(box, app, configured, named):
    speak(box, "earlier", "Done.", permission_mode="auto")
    box.settings.write_text(json.dumps({"permissions": configured}))
    assert app.ask("/new shop HOLD").text.endswith(f", in {named}")


def test_after_a_restart_new_offers_only_the_projects_of_the_last_14_days(box, app, blog):
    until(lambda: len(list(box.folder.glob("state/sessions/[!.]*"))) == 2)
    box.kill()
    for path in box.folder.glob("state/sessions/[!.]*"):
        days = 14.1 if json.loads(path.read_bytes())["id"] == "blog-1" else 13.9
        os.utime(path, (0, time.time() - days * 86400))
    box.reboot(app, {})
    assert [label.split("/")[1] for label in app.ask("/new blog fix it").buttons] == ["shop"]


def test_a_server_that_stays_up_forgets_a_session_after_14_days(box, app):
    box.tune(CARD_SECONDS=1)
    speak(box, "old", "Go on?")
    until(lambda: "No session is open" in app.ask("/sessions").text)
    assert "no session has run" in app.ask("/new shop fix it").text


# --- Words that quote nothing


def test_sessions_of_one_name_are_told_apart_in_a_choice(box, app):
    speak(box, "twin", "Go on?")
    time.sleep(1)
    speak(box, "twin", "Go on?", session_id="other")
    labels = list(app.ask("yes").buttons)
    assert len(labels) == 2
    assert all(label.startswith("shop · twin · ") for label in labels)


def test_a_command_goes_to_the_quoted_session_and_the_next_one_follows(box, app):
    speak(box, "one", "Go on?", permission_mode="plan")
    speak(box, "two", "Go on?")
    assert app.ask("/mode", app.wait()).text.startswith("shop · one is in plan mode")
    assert app.ask("/mode").text.startswith("shop · one is in plan mode")


def test_otherwise_a_card_asks_which_and_keeps_the_words(box, app):
    box.fire(box.turn("Done."), HEADLESS)
    assert "No session could take this" in app.ask("hello").text
    speak(box, "one", "Go on?")
    speak(box, "two", "Go on?")
    offer = app.ask("yes")
    assert box.runs == []
    assert app.click(offer, "shop · two", user="ou_stranger")["type"] == "error"
    app.click(offer, "shop · two")
    (run,) = until(lambda: box.runs)
    assert run["session"] == "two"
    assert run["prompt"] == "yes"


# --- /mute and /help


@pytest.mark.parametrize("slash", ["/", "、", "／"])
def test_mute_and_unmute(box, app, slash):
    box.fire(box.turn("Done."))
    assert "Muted for 2h;" in app.ask(f"{slash}mute").text
    assert "Muted for 30m" in app.ask(f"{slash}静音 30分钟").text
    box.fire(box.turn("Still open?"))
    assert app.cards == []
    assert "Cards are on" in app.ask(f"{slash}unmute").text
    assert "Still open?" in app.wait().text


def test_a_dialog_and_a_failure_get_their_cards_when_the_mute_ends(box, app):
    box.fire(box.turn("Done."))
    assert "Muted for 1d" in app.ask("/mute 1d").text
    desk = Desk(box)
    desk.status("waiting")
    box.fire(box.event("Notification", notification_type="elicitation_dialog", message="Fill in the form"), desk.env)
    box.fire(box.event("StopFailure", error="overloaded", session_id="other"), Desk(box).env)
    assert app.cards == []
    app.ask("/unmute")
    assert app.card_with("Fill in the form")
    assert app.card_with("overloaded")


def test_each_command_has_its_chinese_name_and_claude_codes_panels_have_ours():
    names = {"状态": "status", "会话": "sessions", "停止": "stop", "新建": "new", "模式": "mode", "模型": "model"}
    names.update({"改动": "diff", "文件": "file", "静音": "mute", "取消静音": "unmute", "帮助": "help"})
    names.update(cost="status", usage="status", context="status", resume="sessions")
    assert {name: command_in(f"/{name}")[0] for name in names} == names


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ("/文件a.md", ("file", "a.md")),
        ("/file a.md。", ("file", "a.md")),
        ("/静音2小时", ("mute", "2小时")),
        ("／模式计划", ("mode", "计划")),
        ("/新建shop 加个测试。", ("new", "shop 加个测试。")),
        ("/静音!", ("mute", "")),
        ("/ stop", ("stop", "")),
        ("/文件夹里有什么", ("", "")),
        ("、模式不对", ("", "")),
    ],
)
def test_a_command_may_be_written_as_chinese_is(text, command):
    assert command_in(text) == command


def test_so_may_its_arguments(box, app):
    speak(box, "one", "Go on?")
    assert "Muted for 1h" in app.ask("/mute 一小时").text
    assert "is now in accept edits" in app.ask("/mode 接受编辑").text
    assert box.reply_to(app, None, "/new shop，加个测试")["prompt"] == "加个测试"


def test_words_that_quote_the_status_go_to_the_only_session_or_ask_which(box, app):
    speak(box, "one", "Go on?")
    status = app.ask("/status")
    box.settle()
    assert box.reply_to(app, status)["session"] == "one"
    speak(box, "two", "Go on?")
    assert len(app.ask("go", status).buttons) == 2


def test_they_ask_if_it_lists_a_session_that_has_not_spoken(box, app):
    speak(box, "one", "Go on?")
    Desk(box).status("busy", sessionId="stranger", cwd="/elsewhere")
    status = app.ask("/status")
    box.settle()
    assert list(app.ask("do not delete it", status).buttons) == ["shop · one"]
    assert box.runs == []


def test_words_that_quote_a_choice_run_nowhere(box, app):
    speak(box, "one", "Go on?")
    choice = app.ask("/new add a test")
    box.settle()
    assert "use its buttons" in app.ask("shop", choice).text
    assert box.runs == []


def test_a_session_that_is_brought_down_says_whether_it_works_or_has_failed(box, app):
    mod = Mod(box, "one")
    speak(box, "one", "I will drop the table.", mod.env)
    mod.begin_turn()
    show = {"value": {"do": "show", "session": "one"}}
    status = app.ask("/status")
    app.click(status, show)
    assert app.wait(1).title.startswith("Claude is still working")
    mod.end_turn()
    box.fire(box.event("StopFailure", session_id="one", error="overloaded"), mod.env)
    app.wait(2)
    app.click(status, show)
    assert app.wait(3).title.startswith("Claude stopped on an error")
    assert "Continue" in app.wait(3).buttons


def test_the_list_of_sessions_says_what_one_waits_for(box, app):
    speak(box, "one", "Done.")
    box.ask(box.request("ExitPlanMode", plan="Do it") | {"session_id": "one"})
    app.wait()
    assert "waiting for a plan's approval" in "".join(app.ask("/sessions").buttons)


@pytest.mark.parametrize(("lang", "words"), [("en", "uncommitted"), ("zh", "未提交")])
def test_help_lists_the_table_and_only_the_owner_is_answered(box, app, lang, words):
    box.configure(NOTIFY_LANG=lang)
    box.fire(box.turn("Done.") | {"session_id": SESSION})
    for name in COMMANDS:
        app.say(f"/{name}", user="ou_stranger")
    text = app.ask("/help").text
    assert words in text
    assert [name for name in COMMANDS if f"\n/{name} " not in text] == []
    assert len(app.messages) == 1


def test_plain_words_answer_no_question_that_came_after_them(box, app):
    hook = box.ask(box.request("AskUserQuestion", questions=[{"question": "Drop the table?"}]))
    app.wait()
    assert app.ask("yes", ago=300).text.startswith("Queued")
    assert keeps_waiting(hook)


def test_stop_under_a_card_that_is_not_known_asks_first(box, app):
    mod = Mod(box)
    mod.begin_turn()
    assert app.ask("/stop", ChatMessage({"msg_type": "text"}, None)).title.startswith("Which session?")
    assert mod.turn


def test_plain_words_under_a_permission_card_go_to_no_other_session(box, app):
    mod = Mod(box)
    mod.end_turn("Shall I push?")
    app.wait()
    box.ask(box.request(command="make") | {"session_id": "another"})
    app.wait(2)
    assert app.ask("yes").title.startswith("Which session?")
    assert mod.prompts == []


def test_stop_says_so_when_only_a_panel_is_open(box, app):
    Mod(box).status("waiting", sessionId=SESSION)
    assert "only its terminal can close" in app.ask("/stop").text


def test_a_changed_language_applies_to_the_next_command(box, app):
    box.fire(box.turn())
    box.configure(NOTIFY_LANG="zh")
    assert app.ask("/help").text.startswith("命令")


def test_a_choice_expires_after_a_day(box, app):
    speak(box, "one", "Done.")
    offer = app.ask("/new do it")
    (record,) = (box.folder / "state/choices").iterdir()
    os.utime(record, (time.time() - 86_500,) * 2)
    assert app.click(offer, *offer.buttons)["type"] == "warning"
    assert box.runs == []
