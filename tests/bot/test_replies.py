"""Replies to sessions that have no mod, with a stand-in for `claude`."""

import json
import re
import shutil

import pytest

from claude_notify_bot.claude.launch import carried_options
from fake_app import APP_SECRET, ChatMessage
from sandbox import HEADLESS, REPOSITORY, SESSION, Desk
from stand_in import until
from transcripts import append, user

pytestmark = pytest.mark.settings(NOTIFY_DELAY=0)


def stop_card(box, app, env=HEADLESS, **fields):
    box.fire({**box.turn(), "permission_mode": "default", **fields}, env)
    return app.cards[-1]


@pytest.mark.smoke
def test_a_reply_continues_the_session(box, app):
    prompt = '--dangerously-skip-permissions $(touch x) "好"\nsecond line'
    card = stop_card(box, app, permission_mode="acceptEdits")
    app.tell(prompt, card)
    answer = app.wait(2)
    (run,) = box.runs
    assert run["arguments"] == ["-p", "--resume", SESSION, "--permission-mode", "acceptEdits"]
    assert run["prompt"] == prompt
    assert run["cwd"] == str(box.project)
    assert f"Did: {prompt}" in answer.text
    assert f"To pick this up at the desk: cd {box.project} && claude --resume {SESSION}" in answer.text
    app.say("again", answer)
    assert "Did: again" in app.wait(3).text
    assert box.runs[1]["arguments"] == run["arguments"]
    assert box.runs[1]["pid"] == run["pid"]


def test_the_folder_on_a_replys_answer_is_masked(box, app):
    (folder := box.root / ("ghp_" + "Zq8x" * 9) / "app").mkdir(parents=True)
    app.say("go", stop_card(box, app, cwd=str(folder)))
    assert "ghp_***/app" in app.wait(2).text
    assert "Zq8x" not in str(app.messages)


def test_each_session_keeps_its_own_environment_and_in_memory_only(box, app):
    cards = {}
    for name, umask in (("first", "077"), ("second", "002")):
        env = {**HEADLESS, "ANTHROPIC_BASE_URL": f"http://{name}.invalid", name: "k3y-in-memory", "CLAUDECODE": "1"}
        event = {**box.turn(), "session_id": name}
        box.run(["sh", "-c", f"umask {umask}; {box.command()[2]}"], env, event)
        box.settle()
        cards[name] = app.cards[-1]
    assert not any(b"k3y-in-memory" in path.read_bytes() for path in box.home.rglob("*") if path.is_file())
    app.say("go", cards["second"])
    app.wait(3)
    (run,) = box.runs
    assert run["env"]["ANTHROPIC_BASE_URL"] == "http://second.invalid"
    assert run["umask"] == 0o002
    assert [name for name in ("first", "second", "CLAUDECODE", *HEADLESS) if name in run["env"]] == ["second"]


def test_an_open_terminal_is_forked_and_the_fork_goes_on(box, app):
    desk = Desk(box)
    card = stop_card(box, app, desk.env)
    receipt = app.ask("one", card).text
    assert "in a fork" in receipt
    assert "/reload-plugins" in receipt
    app.wait(2)
    box.fire(box.event("Notification", notification_type="idle_prompt"), desk.env)
    app.say("two", card)
    app.wait(3)
    fork = box.runs[0]["session"]
    assert box.runs[0]["arguments"][:6] == ["-p", "--resume", SESSION, "--fork-session", "--session-id", fork]
    assert box.runs[1]["pid"] == box.runs[0]["pid"]
    assert f"--resume {fork}" in app.wait(3).text
    newer = stop_card(box, app, desk.env)
    desk.process.kill()
    desk.process.wait()
    app.say("three", newer)
    app.wait(5)
    assert box.runs[2]["arguments"][:4] == ["-p", "--resume", SESSION, "--permission-mode"]


def test_stop_reaches_the_fork(box, app):
    card = stop_card(box, app, Desk(box).env)
    app.ask("HOLD", card)
    assert app.ask("/stop", card).text.startswith("Stopped")


def test_a_fork_that_could_not_start_takes_no_later_reply(box, app):
    desk = Desk(box)
    card = stop_card(box, app, {**desk.env, "CLAUDE_COMMAND": "missing"})
    assert "missing was not found" in app.ask("one", card).text
    box.fire(box.turn("Done."), desk.env)
    assert box.reply_to(app, card, "two")["prompt"] == "two"


def test_a_session_reopened_in_another_terminal_is_forked_once_it_is_free(box, app):
    card, desk = stop_card(box, app), Desk(box)
    desk.status("busy", sessionId=SESSION)
    assert app.answers_to(app.say("go", card))[0].startswith("Queued")
    assert box.runs == []
    desk.status("idle", sessionId=SESSION)
    app.wait(2)
    assert "--fork-session" in box.runs[0]["arguments"]


def test_a_reply_never_goes_to_a_fork_that_the_terminal_has_left_behind(box, app):
    desk = Desk(box)
    card = stop_card(box, app, desk.env)
    stale = box.reply_to(app, card, "one")["session"]
    app.wait(2)
    append(box.transcript, user("a long job"))
    desk.status("busy", sessionId=SESSION)
    assert app.ask("停下", card).text.startswith("Queued")
    desk.status("idle", sessionId=SESSION)
    run = until(lambda: box.runs[1:])[0]
    assert run["arguments"][:4] == ["-p", "--resume", SESSION, "--fork-session"]
    assert run["session"] != stale


def test_background_work_does_not_count_as_busy(box, app):
    desk = Desk(box)
    card = stop_card(box, app, desk.env)
    append(box.transcript, {"type": "system", "subtype": "turn_duration"})
    desk.status("busy", sessionId=SESSION)
    assert box.reply_to(app, card)["prompt"] == "go"


@pytest.mark.parametrize("is_open", [True, False])
def test_where_a_shift_tab_could_have_gone_unseen_the_mode_is_no_wider_than_default(box, app, is_open):
    desk = Desk(box)
    card = stop_card(box, app, desk.env, permission_mode="acceptEdits")
    if not is_open:
        desk.process.kill()
        desk.process.wait()
    assert box.reply_to(app, card)["arguments"][-2:] == ["--permission-mode", "default"]


def test_replies_queue_in_order(box, app):
    box.tune(MAX_QUEUED_REPLIES=4)
    card = stop_card(box, app)
    prompts = ["HOLD", *(f"step {n}" for n in range(5))]
    app.tell("HOLD", card)
    receipts = [app.answers_to(message)[0] for message in [app.say(prompt, card) for prompt in prompts[1:]]]
    assert [receipt.split()[0] for receipt in receipts] == [*["Sent"] * 4, "Not"]
    assert len(until(lambda: box.runs)) == 1
    (box.home / "go").touch()
    app.wait(6)
    assert [run["prompt"] for run in box.runs] == prompts[:-1]


def test_a_reply_runs_once_and_a_queued_one_is_not_lost_silently(box, app):
    card = stop_card(box, app)
    running, queued = app.tell("HOLD", card), app.say("/greet", card)
    app.say("HOLD", card, message_id=running)
    app.answers_to(queued)
    until(lambda: box.runs)
    box.settle()
    box.kill("--on-demand")
    until(lambda: not app.links[0].open)
    (box.home / "go").touch()
    assert "Did: HOLD" in app.wait(2).text
    assert "the server stopped before its turn" in app.answers_to(queued, 2)[1]
    assert "stopped while this ran" in app.answers_to(running)[0]
    box.settle()
    app.say("HOLD", card, message_id=running)
    app.answers_to(app.say("/help"))
    assert len(box.runs) == 1
    assert len(app.answers_to(running)) == 1


def test_its_permission_requests_wait_and_a_mute_does_not_hide_its_answer(box, app):
    card = stop_card(box, app)
    box.cli("mute")
    app.tell("HOLD ASK", card)
    app.script = [(429, {"code": 99991400})]
    (box.home / "go").touch()
    app.click(app.wait(2), "Approve")
    assert '"behavior": "allow"' in app.wait(3).text


def test_stopping_the_server_tells_those_who_wait(box, app):
    card = stop_card(box, app)
    app.say("HOLD", card)
    app.answers_to(queued := app.say("/greet", card))
    until(lambda: box.runs)
    box.server("stop")
    assert "Not run" in app.answers_to(queued, 2)[1]


def test_a_later_narrower_mode_counts_before_its_hook_has_spoken(box, app):
    card = stop_card(box, app, permission_mode="bypassPermissions")
    append(box.transcript, user("think first", permissionMode="plan"))
    assert "in plan mode" in app.answers_to(app.say("go", card))[0]
    assert until(lambda: box.runs)[0]["arguments"][-1] == "plan"


def test_a_subagents_mode_is_not_the_sessions(box, app):
    append(box.transcript, user("go", 9, permissionMode="default"))
    box.ask({**box.request(command="make"), "agent_id": "a1", "permission_mode": "bypassPermissions"})
    app.click(app.wait(), "Deny")
    app.say("go", app.wait())
    assert until(lambda: box.runs)[0]["arguments"][-1] == "default"


def test_a_session_that_entered_a_worktree_goes_on_there(box, app):
    worktree = box.project / ".claude/worktrees/feat"
    (worktree / "src").mkdir(parents=True)
    transcript = box.claude / "projects" / re.sub("[^A-Za-z0-9]", "-", str(worktree)) / "s.jsonl"
    env = {**HEADLESS, "CLAUDE_PROJECT_DIR": str(box.project)}
    app.say("go", stop_card(box, app, env, cwd=str(worktree / "src"), transcript_path=str(transcript)))
    assert until(lambda: box.runs)[0]["cwd"] == str(worktree)


def test_an_app_that_was_replaced_is_let_go(box, app, feishu):
    stop_card(box, app)
    link = app.link()
    box.configure(FEISHU_OWNER_ID="", FEISHU_WEBHOOK_URL=feishu.url)
    until(lambda: not link.open)
    assert len(app.links) == 1


def test_a_revoked_owner_is_obeyed_no_more_whatever_else_overrides_the_app(box, app):
    box.tune(TICK_SECONDS=100)  # so that the connection stays
    env = {**HEADLESS, "CLAUDE_NOTIFY_FEISHU_APP_SECRET": APP_SECRET}
    card = stop_card(box, app, env)
    hook = box.ask(box.request(command="make") | {"session_id": "other"}, {**env, "PERMISSION_HEADLESS_WAIT": "99"})
    request = app.wait(2)
    box.reply_to(app, card, "HOLD")
    app.answers_to(queued := app.say("/greet", card))
    box.configure(FEISHU_OWNER_ID="")
    assert app.click(request, "Approve")["type"] == "error"
    app.say("later", card)
    (box.home / "go").touch()
    assert "no longer this app's owner" in app.answers_to(queued, 2)[1]
    assert [run["prompt"] for run in box.runs] == ["HOLD"]
    assert hook.poll() is None


def test_a_run_that_the_turn_itself_starts_is_not_from_the_chat(box, app):
    box.fire(box.turn("Done."), {**HEADLESS, "CLAUDE_NOTIFY_REPLY_SESSION": "its-parent"})
    assert app.messages == []


def test_failures_are_reported_once(box, app):
    box.tune(REPORT_SECONDS=0.3)
    card = stop_card(box, app, Desk(box).env)
    failure = app.answers_to(app.say("CRASH", card), 2)[1]
    assert all(part in failure for part in ("exit code 1", "No conversation found", "TOKEN=***", f"resume {SESSION}"))
    assert "Did: NO HOOK" in app.answers_to(app.say("NO HOOK", card), 2)[1]
    assert "gave no answer" in app.answers_to(app.say("MUTE", card))[-1]
    overloaded = app.say("OVERLOAD", card)
    assert "The API is overloaded" in app.wait(2).text
    app.say("go", card)
    app.wait(3)
    assert overloaded not in [message.reply_to for message in app.messages]


def test_a_crash_is_reported_though_the_next_turn_ends_at_once(box, app):
    box.tune(REPORT_SECONDS=20)
    card = stop_card(box, app)
    crashed = app.tell("CRASH", card)
    until(lambda: box.runs and not box.processes("bin/claude"))
    app.tell("go", card)
    assert "exit code 1" in app.answers_to(crashed)[0]


def test_what_starts_nothing(box, app):
    card = stop_card(box, app)
    stranger = app.say("go", card, user="ou_stranger")
    told = {
        "11m": app.say("go", card, ago=665),
        "arrived 20m": app.say("/mute", ago=1205),
        "knows no session": app.say("go", ChatMessage({"a": 1}, None)),
        "only text": app.say({"file_key": "k"}, card, message_type="sticker"),
        "write /mute 30m": app.say("/mute 5"),
    }
    for words, message in told.items():
        (answer,) = app.answers_to(message)
        assert words in answer
    assert box.runs == []
    assert stranger not in [message.reply_to for message in app.messages]
    assert not (box.folder / "state/muted-until").exists()


def test_each_of_our_words_about_a_session_can_be_replied_to(box, app):
    box.tune(REPORT_SECONDS=0.1)
    message = app.say("NO HOOK", stop_card(box, app, permission_mode="plan"))
    for ours in (app.message_to(message, 2), app.message_to(message, 1)):
        assert box.reply_to(app, ours)["session"] == SESSION


def test_a_reply_that_overtakes_feishus_answer_to_the_send(box, app):
    app.stalled = True
    box.fire(box.turn(), HEADLESS, wait=False)
    app.say("quick", app.wait())
    app.stalled = False
    assert "Did: quick" in app.wait(2).text


@pytest.mark.parametrize(
    ("text", "told", "prompt"),
    [
        ("/compact", "/compact has run", "/compact"),
        ("/greet Li", None, "/greet Li"),
        ("/etc/hosts is wrong", None, "`/etc/hosts` is wrong"),
        ("/tmp is full", None, "`/tmp` is full"),
        ("/clear", "use /new", None),
        ("/config", "panel", None),
        ("/model", "write /model", None),
        ("/model unknown", "No such model", None),
        ("/stpo", "has no /stpo", None),
    ],
)
def test_a_command_happens_or_is_refused_with_the_reason(box, app, text, told, prompt):
    if told:
        assert told in app.ask(text, stop_card(box, app)).text
    else:
        app.tell(text, stop_card(box, app))
    assert [run["prompt"] for run in (until(lambda: box.runs) if prompt else box.runs)] == [prompt] * bool(prompt)


def test_a_chosen_model_outlasts_the_run(box, app):
    box.tune(RUN_IDLE_SECONDS=0.1)
    card = stop_card(box, app)
    assert "now uses the model sonnet" in app.ask("/model sonnet", card).text
    until(lambda: not box.processes("bin/claude"))
    assert box.reply_to(app, card)["arguments"][-2:] == ["--model", "sonnet"]


def test_a_reply_that_cannot_be_recorded_is_not_run(box, app):
    card = stop_card(box, app)
    shutil.rmtree(box.folder / "state/messages")
    (box.folder / "state/messages").touch()
    assert "might run twice" in app.answers_to(app.say("go", card))[0]
    assert box.runs == []


def test_the_limits_of_a_headless_run_that_has_ended_are_kept(box, app):
    append(box.transcript, {"type": "permission-mode", "permissionMode": "plan"})
    options = ["--disallowedTools", "Bash(rm *)", "Edit", "--allowedTools", "Write", "--model=m", "the prompt"]
    script = f"export CLAUDE_PID=$$; {box.command()[2]}"
    box.run(["sh", "-c", script, *options], HEADLESS, box.event("StopFailure", error="x"))
    app.say("go", app.wait())
    assert until(lambda: box.runs)[0]["arguments"][3:] == ["--permission-mode", "plan", *options[:3], "--model=m"]


@pytest.mark.parametrize(
    ("words", "kept"),
    [
        (["--tools", "", "-p", "hi"], ["--tools", ""]),
        (["--tools=Read", "hi", "--restricted", "hi"], ["--tools=Read", "--restricted"]),
        (["--settings", "{}", "hi", "--dangerously-skip-permissions", "--", "--model", "x"], ["--settings", "{}"]),
    ],
)
def test_carried_options(words, kept):
    assert carried_options(["claude", *words]) == kept


@pytest.mark.parametrize(
    "why", ["folder is gone", "set CLAUDE_COMMAND", "another model gateway", "could not be read", "limits"]
)
def test_a_reply_that_cannot_run_as_the_session_did(box, app, why):
    card = stop_card(box, app)
    if "read" in why:
        box.fire(box.turn("Done."), {**HEADLESS, "CLAUDE_PID": "99999999"})
    elif "limits" in why:
        box.fire(box.turn("Done."), {**HEADLESS, "CLAUDE_CODE_ENTRYPOINT": "cli", "CLAUDE_JOB_DIR": "/background"})
    elif "folder" in why:
        shutil.rmtree(box.project)
    elif "COMMAND" in why:
        (box.root / "bin/claude").unlink()
        box.configure(CLAUDE_COMMAND="no-such-claude")
        box.fire(box.turn("Done."))
    elif "gateway" in why:
        box.settings.write_text(json.dumps({"env": {"ANTHROPIC_BASE_URL": "http://switched.invalid"}}))
    assert why in app.answers_to(app.say("go", card))[0]
    assert box.runs == []


@pytest.mark.parametrize(("command", "first"), [("~/my claude", "-p"), ("'~/my claude' code", "code")])
def test_claude_command(box, app, command, first):
    (box.home / "my claude").symlink_to(REPOSITORY / "tests/fake_claude.py")
    box.configure(CLAUDE_COMMAND=f'"{command}"')
    app.say("go", stop_card(box, app))
    app.wait(2)
    assert box.runs[0]["arguments"][0] == first


def test_a_reply_to_a_fork_leaves_the_terminals_new_question_held(box, app):
    box.configure(NOTIFY_DELAY=60)
    desk = Desk(box)
    desk.last_key(999)
    desk.status("idle", sessionId=SESSION)
    box.reply_to(app, stop_card(box, app, desk.env), "go")
    fork = app.card_with("Did: go")
    desk.last_key(0)
    box.fire(box.turn("Shall I drop the table?", 0), desk.env)
    box.reply_to(app, fork, "more")
    app.card_with("Did: more")
    desk.last_key(999)
    assert app.card_with("drop the table").title.startswith("Claude needs your reply")


def test_a_subagents_event_hides_no_narrower_mode(box, app):
    desk = Desk(box)
    desk.last_key(999)
    desk.status("idle", sessionId=SESSION)
    card = stop_card(box, app, desk.env)
    append(box.transcript, user("plan only", permissionMode="plan"))
    hook = box.ask(box.request(command="make") | {"agent_id": "a1"}, desk.env)
    app.card_with("make")
    desk.process.kill()
    desk.process.wait()
    hook.wait(30)
    assert box.reply_to(app, card)["arguments"][-1] == "plan"
