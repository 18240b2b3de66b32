"""From ./install.sh --webhook to a card and back, with the real Claude Code client and default settings."""

import json
import os
import re
import signal
import time

import pytest

from browser import Browser, press
from real_client import DIALOG, Client, bash, leave_at
from stand_in import until
from transcripts import text, thinking, tool

pytestmark = pytest.mark.isolated


@pytest.fixture
def client(bare_box, feishu):
    client = Client(bare_box)
    bare_box.install("--webhook", feishu.url)
    feishu.messages.clear()
    yield client
    client.close()
    assert feishu.refusals == []


def hooks(box):
    return set(box.processes("claude_notify.py")) - set(box.processes("--bridge"))


@pytest.mark.smoke
def test_a_headless_turn(client, feishu):
    run = client.headless([thinking("Hm."), text("Looking."), *bash("ls")], [text("Part one."), text("Go on?")])
    assert run.communicate(timeout=60) == ("Part one.Go on?\n", "")
    assert "思考过程\nHm.\n**答复**\nLooking.\n\nPart one.\n\nGo on?\n" in feishu.wait().text


def test_a_failed_turn(client, feishu):
    terminal = client.interactive(429)
    leave_at(terminal, "scripted 429")
    assert "被限流了" in feishu.wait().text


def test_a_failed_headless_turn(client, feishu):
    feishu.limits_rate = False
    for run in range(1, 5):  # the client's exit races with the hook
        assert client.headless(500).wait(60) == 1
        assert "模型服务出错" in feishu.wait(run).text


def test_interactive_turns(client, bare_box, feishu):
    box = bare_box
    terminal = client.interactive("First question?", "Done quickly.", [thinking("Hm."), text("One."), text("Push?")])
    terminal.wait_for("First question?")
    until(lambda: box.outbox)
    terminal.type("an answer")
    terminal.wait_for("Done quickly.")
    box.settle()
    assert feishu.messages == []
    terminal.type("more")
    leave_at(terminal, "Push?")
    card = feishu.wait()
    assert card.text.startswith("思考过程\nHm.\n**答复**\nOne.\n\nPush?")
    assert "claude --resume" not in card.text
    assert "shop" in card.title
    assert "hook error" not in terminal.screen().lower()


@pytest.mark.parametrize(("how", "cards"), [("/exit", 0), ("/clear", 0), ("/logout", 0), ("hang up", 1)])
def test_leaving_while_a_card_is_held(client, bare_box, feishu, how, cards):
    box = bare_box
    box.configure(NOTIFY_DELAY=12)
    terminal = client.interactive("Push?")
    terminal.wait_for("Push?")
    until(lambda: box.outbox)
    terminal.close() if how == "hang up" else terminal.type(how)
    until(lambda: not box.outbox)
    assert len(feishu.messages) == cards


def test_a_broken_webhook_is_told_in_the_terminal(client, bare_box, feishu):
    box = bare_box
    box.configure(NOTIFY_DELAY=0, FEISHU_WEBHOOK_URL=feishu.url + "x")
    terminal = client.interactive("Push?")
    until(lambda: (box.folder / "state/alert").exists())
    terminal.type("yes")
    terminal.wait_for("claude-notify cannot send cards")
    box.settle()
    box.server("stop")
    assert {code for code, _ in feishu.refusals} == {19001}
    assert not client.model.was_told("claude-notify cannot")
    feishu.refusals.clear()


def test_each_of_the_four_buttons(client, bare_box, feishu):
    box = bare_box
    script = [bash("touch allowed"), bash("touch denied"), bash("git init a"), bash("git init b"), bash("touch never")]
    terminal = client.interactive(*script)
    leave_at(terminal, DIALOG)
    assert "已收到" in press(feishu.wait(1), "allow").text
    press(feishu.wait(2), "deny", reason="用别的名字")
    assert "Bash(git init *)" in feishu.wait(3).text
    press(feishu.wait(3), "always")
    assert "touch never" in feishu.wait(4).text
    press(feishu.wait(4), "interrupt")
    terminal.wait_for("Interrupted")
    assert sorted(path.name for path in box.project.iterdir()) == [".claude", "a", "allowed", "b"]
    assert client.model.was_told("用别的名字")
    assert len(client.model.requests) == len(script)
    saved = json.loads((box.project / ".claude/settings.local.json").read_text())
    assert saved["permissions"]["allow"] == ["Bash(git init *)"]


def test_a_mode_change(client, bare_box, feishu):
    box = bare_box
    terminal = client.interactive([tool("Write", file_path="a.txt", content="hi")])
    leave_at(terminal, "Do you want to create")
    Browser().open(feishu.wait().buttons["批准，并自动接受所有编辑"]).submit()
    terminal.wait_for("accept edits on")
    assert until((box.project / "a.txt").exists)


def test_a_question_and_a_plan(client, feishu):
    options = [{"label": label, "description": "d"} for label in ("Auth", "Logs", "Cache")]
    questions = [{"question": f"Q{n}?", "header": "H", "options": options, "multiSelect": n == 1} for n in range(3)]

    def write_plan(content):
        path = r"/[\w/.-]+/plans/[\w-]+\.md"
        return lambda request: [tool("Write", file_path=re.search(path, request)[0], content=content)]

    script = [
        [text("SQLite 会锁表"), tool("AskUserQuestion", questions=questions)],
        write_plan("# Do it"),
        [tool("ExitPlanMode")],
        write_plan("# Test it, then do it"),  # Claude Code does not ask about the same plan twice
        [tool("ExitPlanMode")],
    ]
    terminal = client.interactive(*script, mode="plan")
    leave_at(terminal, "Q0?")
    assert "SQLite 会锁表" in feishu.wait(1).text
    press(feishu.wait(1), "allow", q0="1", q1=["0", "2"], text2="my own")
    assert "# Do it" in feishu.wait(2).text
    press(feishu.wait(2), "deny", reason="Add tests first")
    press(feishu.wait(3), "always")
    terminal.wait_for("Done.")
    terminal.wait_for("accept edits on")
    told = [r"\"Q0?\"=\"Logs\"", r"\"Q1?\"=\"Auth, Cache\"", r"\"Q2?\"=\"my own\"", "Add tests first", "has approved"]
    assert [words for words in told if not client.model.was_told(words)] == []


def test_a_yes_in_the_terminal_leaves_nothing_behind(client, bare_box, feishu):
    box = bare_box
    terminal = client.interactive(bash("python3 -c \"import time; time.sleep(8); open('finished', 'w')\""))
    leave_at(terminal, DIALOG)
    page = Browser().open(feishu.wait().link("interrupt"))
    terminal.press("Enter")
    until(lambda: not hooks(box))
    assert not (box.project / "finished").exists()  # noticed while the command still runs
    assert "已在终端里处理" in page.submit().text
    terminal.wait_for("Done.")
    assert (box.project / "finished").exists()
    assert len(feishu.messages) == 1


def test_answers_at_the_desk_send_nothing(client, bare_box, feishu):
    box = bare_box
    terminal = client.interactive(bash("touch a"), bash("touch a"), [tool("Read", file_path="/etc/passwd")])
    for asked in (1, 2, 3):
        until(lambda asked=asked: len(client.model.requests) == asked)
        terminal.wait_for(DIALOG)
        assert hooks(box)  # an earlier run of the same command is no answer
        time.sleep(7 if asked == 1 else 0)  # past Claude Code's own permission_prompt notification
        terminal.press("Enter")
    terminal.wait_for("Done.")
    until(lambda: not hooks(box) and not box.outbox)
    assert feishu.messages == []


def test_a_no_in_one_terminal_leaves_another_sessions_request_alive(client, bare_box, feishu):
    box = bare_box
    first = client.interactive(bash("touch first"))
    leave_at(first, DIALOG)
    feishu.wait(1)
    leave_at(client.interactive(bash("touch second")), DIALOG)
    feishu.wait(2)
    first.press("Escape")  # Claude Code now kills the hook that started the server, and all its descendants
    until(lambda: Browser().open(feishu.wait(1).link("allow")).status == 410)
    press(feishu.wait(2), "allow")
    assert until((box.project / "second").exists)
    assert not (box.project / "first").exists()


def test_the_hook_leaves_when_claude_is_killed(client, bare_box, feishu):
    box = bare_box
    terminal = client.interactive(bash("touch a"))
    leave_at(terminal, DIALOG)
    card = feishu.wait()
    os.kill(int(terminal.pid), signal.SIGKILL)
    until(lambda: not hooks(box))
    assert Browser().open(card.link("allow")).status == 410


def test_a_hang_up_while_a_request_is_held_still_gets_a_card(client, bare_box, feishu):
    box = bare_box
    box.configure(NOTIFY_DELAY=15)
    terminal = client.interactive(bash("touch a"))
    terminal.wait_for(DIALOG)
    terminal.close()
    assert feishu.wait().buttons == {}
    assert "touch a" in feishu.wait().text


def test_a_card_outlives_a_killed_server(client, bare_box, feishu):
    box = bare_box
    leave_at(client.interactive(bash("touch a")), DIALOG)
    card = feishu.wait()
    box.settle()
    old = box.kill_server()
    until(lambda: box.status().get("pid", old) != old and box.status()["pages"])
    press(card, "allow")
    assert until((box.project / "a").exists)
    assert len(feishu.messages) == 1


def test_a_subagent(client, bare_box, feishu):
    box = bare_box
    box.configure(NOTIFY_DELAY=30)
    client.model.subagent_script = [bash("sleep 4"), bash("touch approved"), bash("touch typed")]
    agent = tool("Agent", description="Make files", prompt="SUBTASK", subagent_type="general-purpose")
    terminal = client.interactive([agent], "Delegated.")
    leave_at(terminal, "Delegated.")
    assert "general-purpose (Make files)" in feishu.wait(1).text
    press(feishu.wait(1), "allow")
    assert "touch typed" in feishu.wait(2).text
    assert (box.project / "approved").exists()
    assert DIALOG not in terminal.screen()
    terminal.press("Right")
    leave_at(terminal, DIALOG)
    assert feishu.wait(3).buttons == {}
    assert "touch typed" in feishu.wait(3).text
    time.sleep(2)
    assert len(feishu.messages) == 3


def test_a_subagents_hook_lets_go_of_a_user_who_never_left(client, bare_box, feishu):
    box = bare_box
    box.configure(NOTIFY_DELAY=0)
    client.model.subagent_script = [bash("touch a")]
    terminal = client.interactive([tool("Agent", description="Make", prompt="SUBTASK")], "Delegated.")
    feishu.wait()
    terminal.press("Right")
    terminal.wait_for(DIALOG)


def test_headless_permission_requests(client, bare_box, feishu):
    box = bare_box
    assert client.headless(bash("touch a"), bash("touch b")).communicate(timeout=60)[0] == "Done.\n"
    box.settle()
    (card,) = feishu.messages
    assert "PERMISSION_HEADLESS_WAIT" in card.text
    box.configure(PERMISSION_HEADLESS_WAIT=60)
    run = client.headless(bash("touch c"))
    press(feishu.wait(2), "allow")
    assert run.communicate(timeout=60)[0] == "Done.\n"
    assert [path.name for path in box.project.iterdir()] == ["c"]
