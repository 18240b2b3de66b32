"""Words that quote nothing, files that wait for their words, receipts, and steering."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from claude_notify_bot.topics import Mention, sessions_meant
from fake_app import REACTION_SCOPE
from fake_mod import Mod
from sandbox import HEADLESS, decision
from stand_in import until
from transcripts import append, user

pytestmark = pytest.mark.settings(NOTIFY_DELAY=0)


@pytest.mark.parametrize(
    ("chat", "meant"),
    [
        ([], ""),
        ([(-1, "A", True)], "A"),
        ([(-99, "B", True), (-31, "A", True)], "A"),
        ([(-99, "B", True), (-29, "A", True)], "AB"),
        ([(-9, "B", True), (-5, "A", False), (-1, "A", True)], "A"),
        ([(-9, "A", False), (-1, "B", True)], "BA"),
        ([(-9, "A", False), (1, "B", True)], "A"),
    ],
)
def test_which_session_words_were_written_to(chat, meant):
    assert "".join(sessions_meant([Mention(*each) for each in chat], 0)) == meant


def speak(box, name, answer):
    box.transcript = box.transcript.with_name(f"{name}.jsonl")
    box.fire({**box.turn(answer), "session_id": name, "permission_mode": "default"}, HEADLESS)


def test_a_follow_up_takes_no_tap_and_one_message(box, app):
    box.configure(STOP_NOTIFY_AFTER=0)
    speak(box, "only", "Done.")
    app.tell("再补个用例")
    assert "Did: 再补个用例" in app.wait(2).text
    assert len(app.messages) == 2


def test_words_follow_the_conversation_not_another_sessions_open_question(box, app):
    speak(box, "a", "Go on?")
    speak(box, "b", "Shall I drop the table?")
    own = app.tell("fix it", app.wait())
    app.card_with("Did: fix it")
    app.tell("提交并推送吧")
    app.card_with("Did: 提交")
    app.tell("no", app.wait(2))
    app.card_with("Did: no")
    app.tell("quoting myself", SimpleNamespace(id=own))
    assert [run["session"] for run in box.runs] == ["a", "a", "b", "a"]


def test_a_quoted_card_beats_the_first_of_its_chain(box, app):
    speak(box, "a", "Go on?")
    speak(box, "b", "Go on?")
    assert box.reply_to(app, app.wait(2), root_id=app.wait(1).id)["session"] == "b"


def ask_a_question(box, app, session):
    question = {"question": "Which?", "options": [{"label": "This"}, {"label": "That"}]}
    count = len(app.cards)
    hook = box.ask(box.request("AskUserQuestion", questions=[question]) | {"session_id": session})
    card = app.wait(count + 1)
    box.settle()
    return hook, card


def test_a_threads_first_question_does_not_take_words_for_another_session(box, app):
    speak(box, "b", "Go on?")
    hook, question = ask_a_question(box, app, "a")
    assert box.reply_to(app, app.wait(1), root_id=question.id)["session"] == "b"
    assert hook.poll() is None


def test_words_that_waited_for_a_choice_answer_no_later_question_and_can_be_recalled(box, app):
    speak(box, "a", "Go on?")
    speak(box, "b", "Go on?")
    choice = app.message_to(message := app.say("old words"))
    hook, _ = ask_a_question(box, app, "b")
    app.click(choice, {"value": {"do": "choose", "message": message, "session": "b"}})
    assert "Queued" in app.answers_to(message, 2)[1]
    app.recall(message)
    app.ask("/help")
    hook.kill()
    assert box.reply_to(app, app.wait(2), "new words")["prompt"] == "new words"


def test_a_press_on_stop_drops_pictures_that_wait_for_their_words(box, app):
    box.tune(CAPTION_SECONDS=4)
    mod = Mod(box)
    mod.begin_turn()
    status = app.ask("/status")
    app.files = {"a": ("image", b"a")}
    picture = app.say({"image_key": "a"}, message_type="image")
    app.ask("/help")
    app.click(status, next(label for label in status.buttons if "Stop" in label))
    assert "Not run" in app.answers_to(picture)[0]
    assert mod.prompts == []


def test_stop_finds_a_session_with_only_background_work(box, app):
    mod = Mod(box)
    mod.status("busy", sessionId=mod.session)
    assert app.ask("/停止！").text.startswith("Stopped")


def test_a_prompt_without_an_answer_holds_nothing_up_for_ever(box, app):
    box.tune(ENTRY_SECONDS=0.5)
    mod = Mod(box)
    mod.takes_prompts.clear()
    assert "not known whether" in app.ask("one").text
    assert "no turn running" in app.ask("/stop", app.messages[-1]).text
    mod.takes_prompts.set()


def test_the_answer_to_a_turn_from_the_chat_comes_after_the_server_was_killed(box, app):
    mod = Mod(box)
    app.ask("go")
    box.settle()
    killed = box.kill_server()
    until(lambda: box.status().get("pid", killed) != killed)
    mod.wait_until_known()
    mod.end_turn("Done quickly.")
    assert "Done quickly." in app.wait().text


def test_a_sessions_name_is_masked(box, app):
    append(box.transcript, user("deploy with ghp_" + "a1B2c3D4e5F6" * 3, 9))
    box.fire(box.turn(), HEADLESS)
    assert "deploy with ghp_***" in "".join(app.ask("/sessions").buttons)
    assert box.files_holding("a1B2c3") == [box.transcript.name]


def test_choosing_a_closed_session_brings_its_answer_and_makes_it_current(box, app):
    speak(box, "quiet", "A quick answer.")
    speak(box, "later", "Go on?")
    card = app.ask("/sessions")
    assert [label.split(" · ")[2] for label in card.buttons] == ["waiting for a reply", "closed"]
    app.click(card, list(card.buttons)[1])
    assert "A quick answer." in app.wait(2).text
    box.settle()
    assert box.reply_to(app, None)["session"] == "quiet"


def test_sessions_lists_the_latest_15(box, app):
    for number in range(16):
        append(box.transcript.with_name(f"s{number}.jsonl"), {"type": "ai-title", "aiTitle": f"s{number}"})
        speak(box, f"s{number}", "Done.")
    assert [label.split(" · ")[1] for label in app.ask("/sessions").buttons] == [f"s{n}" for n in range(15, 0, -1)]


def test_another_owners_sessions_are_not_listed_and_take_no_press(box, app):
    box.fire(box.turn("Done.") | {"session_id": "theirs"}, {"CLAUDE_NOTIFY_FEISHU_OWNER_ID": "ou_colleague"})
    speak(box, "mine", "Go on?")
    card = app.ask("/sessions")
    assert len(card.buttons) == 1
    for press in ("show", "stop"):
        assert app.click(card, {"value": {"do": press, "session": "theirs"}})["type"] == "warning"


def test_pictures_wait_for_their_words_and_reading_them_needs_no_approval(box, app):
    box.tune(CAPTION_SECONDS=30)
    mod = Mod(box)
    app.files = {key: ("image", key.encode()) for key in "abc"}
    for key in "abc":
        app.say({"image_key": key}, message_type="image")
    assert "Just type" in app.ask("/help").text
    app.say("like these")
    (prompt,) = until(lambda: mod.prompts)
    words, _, *lines = prompt.splitlines()
    paths = [line.removeprefix("Attached: ") for line in lines]
    assert words == "like these"
    assert [Path(path).read_text() for path in paths] == ["a", "b", "c"]
    assert decision(box.ask(box.request("Read", file_path=paths[0]), mod.env)) == {"behavior": "allow"}
    assert app.cards == []
    Path(paths[1]).unlink()
    Path(paths[1]).symlink_to(box.folder / ".env")
    others = [box.request("Read", file_path=paths[1]), box.request("Write", file_path=paths[0])]
    for count, request in enumerate([*others, box.request("Read", file_path=paths[0]) | {"session_id": "other"}], 1):
        box.ask(request)
        assert "Deny" in app.wait(count).buttons


def test_without_the_scope_a_receipt_is_a_line_that_names_the_cure_once(box, app):
    app.scopes.remove(REACTION_SCOPE)
    speak(box, "only", "Go on?")
    assert [REACTION_SCOPE in app.ask(words).text for words in ("HOLD", "/greet")] == [True, False]
    assert app.count("reactions") == 1


def test_words_enter_a_running_turn_and_a_late_recall_gets_a_word(box, app):
    mod = Mod(box)
    mod.end_turn("Shall I?")
    app.wait()
    mod.begin_turn()
    message = app.tell("等等，别删")
    assert mod.orders[-1]["steers"]
    assert mod.prompts == ["等等，别删"]
    app.recall(message)
    assert "came too late" in app.wait(2).text


def test_a_receipt_never_follows_its_answer(box, app):
    mod = Mod(box)
    mod.end_turn("Shall I?")
    mod.on_prompt = lambda: box.fire(box.event("StopFailure", error="server_error"), mod.env)
    app.say("go", app.wait())
    assert app.wait(2).title.startswith("Claude stopped on an error")
    mod.end_turn()
    app.ask("/help")
    assert app.reactions == []
    assert len(app.messages) == 3


def test_a_turn_that_leaves_a_subagent_running_is_not_called_finished(box, app):
    mod = Mod(box)
    app.ask("go")
    box.fire(box.turn("Started it.") | {"background_tasks": [{"type": "subagent"}]}, mod.env)
    assert app.wait().title.startswith("Claude is still working")


@pytest.mark.parametrize(
    ("text", "title"), [("/状态", "Sessions"), ("/cost", "Sessions"), ("、会话", "Recent sessions")]
)
def test_other_names_of_commands(box, app, text, title):
    speak(box, "only", "Go on?")
    assert app.ask(text).title == title
    assert "has no /不存在" in app.ask("/不存在").text


def test_a_terminal_that_opens_during_a_turn_from_the_phone_ends_it_and_both_are_told(box, app):
    box.fire(box.turn() | {"permission_mode": "default"}, HEADLESS)
    message = app.tell("HOLD", app.wait())
    mod = Mod(box)
    assert "was just opened in a terminal" in app.answers_to(message)[0]
    until(lambda: not box.processes("bin/claude"))
    assert "has been stopped" in next(order["text"] for order in mod.orders if order["do"] == "log")
    app.tell("go on")
    assert mod.prompts == ["go on"]
