"""A day from the phone with the real Claude Code client: steering, modes, files and failures."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from real_client import DIALOG, bash, chat_client, leave_at
from sandbox import REPOSITORY
from stand_in import until
from transcripts import append, text, tool

pytestmark = pytest.mark.isolated
WORDS = {
    "zh": {"approve": "批准运行", "auto": "批准，并切换到自动模式", "refresh": "刷新", "continue": "继续"},
    "en": {
        "approve": "Approve",
        "auto": "Approve, and switch to auto mode",
        "refresh": "Refresh",
        "continue": "Continue",
    },
}
ON_A_PHONE = "writing from a phone"


@pytest.fixture
def client(app, bare_box):
    with chat_client(bare_box, app) as client:
        yield client


def begin(client, app, where, lang="zh", mode="default"):
    """A session whose first card is in the chat. Returns its terminal, if it has one."""
    client.box.configure(NOTIFY_LANG=lang)
    terminal = None
    if where == "terminal":
        leave_at(terminal := client.interactive("Go on?", mode=mode), "Go on?")
    else:
        client.headless("Go on?", options=["--permission-mode", mode]).wait(60)
    app.wait(1)
    client.box.settle()
    return terminal


@pytest.mark.parametrize(("where", "lang"), [("terminal", "zh"), ("run", "en")])
def test_just_type_steer_fetch_a_file_and_continue(client, app, where, lang):
    box, words = client.box, WORDS[lang]
    client.allow("Bash")
    begin(client, app, where, lang)
    waits = "until [ -e go ]; do sleep 0.1; done; echo 1 > result.csv"
    client.model.script += [[text("Deleting the old API next."), *bash(waits)], "Kept it. See result.csv."]
    app.tell("clean up")
    card = until(lambda: "until [" in (status := app.ask("/status")).text and status)
    assert "Deleting the old API next." in card.text
    assert "0%" in card.text
    assert ON_A_PHONE in json.dumps(client.model.requests[-1])
    app.answers_to(app.say("等等，别删"))
    app.say("and the tests too")
    time.sleep(0.5)
    (box.project / "go").touch()
    answer = app.card_with("Kept it.")
    assert len(client.model.requests) == 3
    assert client.last_request().index("等等，别删") < client.last_request().index("and the tests too")
    until(lambda: app.click(card, words["refresh"]) or "until [" not in card.text)
    app.click(answer, "📎 result.csv")
    assert until(lambda: app.uploads) == {"file_0": ("result.csv", b"1\n")}

    def reads_it(request):
        return [tool("Read", file_path=str(next(box.folder.glob("files/*"))))]

    app.files["f"], client.model.script[:] = ("file", b"order 4711"), [reads_it, 500, "Went on."]
    app.say({"file_key": "f", "file_name": "三月订单.csv"}, message_type="file")
    app.say("sum it")
    failure = until(lambda: [card for card in app.cards if "card" in card and words["continue"] in card.buttons])[0]
    assert client.model.was_told("order 4711")
    assert client.model.was_told("三月订单.csv")
    app.click(failure, words["continue"])
    app.card_with("Went on.")
    assert words["approve"] not in str(app.messages)


def test_with_the_first_client_that_has_mods_words_wait_for_the_turn(app, bare_box):
    with chat_client(bare_box, app, "TEST_FIRST_MOD_CLAUDE_BIN") as client:
        client.allow("Bash")
        begin(client, app, "terminal")
        client.model.script += [bash("until [ -e go ]; do sleep 0.1; done"), "First.", "Second."]
        app.tell("work")
        assert app.ask("and then this").text.startswith("已排队")
        (bare_box.project / "go").touch()
        app.card_with("Second.")
        assert client.model.was_told(ON_A_PHONE)
        assert "已切换到模型 haiku" in app.ask("/model haiku").text


@pytest.mark.parametrize("lang", ["zh", "en"])
def test_modes_and_models_in_a_terminal(client, app, lang):
    terminal = begin(client, app, "terminal", lang, mode="auto")
    plan_mode = {"zh": "已切换到计划模式", "en": "is now in plan mode"}[lang]
    assert plan_mode in app.ask("/mode plan").text
    terminal.wait_for("plan mode on")

    def writes_the_plan(request):
        return [tool("Write", file_path=re.findall(r"/[\w/.-]+/plans/[\w-]+\.md", request)[-1], content="# The plan")]

    client.model.script += [writes_the_plan, [tool("ExitPlanMode")], "Planned."]
    app.say("plan it")
    app.click(app.wait(2), WORDS[lang]["auto"])
    terminal.wait_for("auto mode on")
    app.card_with("Planned.")
    assert app.ask("/model haiku").text.endswith(("默认模型", "your default"))
    assert json.loads(client.box.settings.read_bytes())["model"] == "haiku"
    app.say("again")
    app.card_with("Done.")
    assert "haiku" in client.model.requests[-1]["model"]


def test_a_terminal_changes_its_mode_with_the_open_request(client, app):
    terminal = client.interactive(bash("git init"))
    leave_at(terminal, DIALOG)
    app.wait(1)
    wish = app.say("/mode acceptEdits")
    app.click(app.wait(2), "批准，并自动接受所有编辑")
    assert "已切换到自动接受编辑" in app.answers_to(wish, 2)[1]
    terminal.wait_for("accept edits on")


def test_modes_in_a_run(client, app):
    client.allow(disableAutoMode="disable")
    begin(client, app, "run", mode="plan")
    assert "Claude Code 拒绝了" in app.ask("/mode auto").text
    assert "已切换到自动接受编辑" in app.ask("/mode acceptEdits").text
    client.model.script.append([tool("Write", file_path=str(client.box.project / "a"), content="a")])
    app.say("write it")
    assert "修改的文件：a" in app.wait(2).text


def test_replies_enter_after_claude_has_deleted_the_folder_that_it_is_in(client, app):
    client.allow("Bash")
    leave_at(client.interactive(bash("mkdir scratch && cd scratch"), "Go on?", "Went on."), "Go on?")
    (client.box.project / "scratch").rmdir()
    app.say("yes", app.wait(1))
    app.card_with("Went on.")


def test_a_form_in_a_run_is_declined_and_claude_goes_on(client, app):
    server = {"command": sys.executable, "args": [str(REPOSITORY / "tests/fake_mcp.py")]}
    (client.box.project / ".mcp.json").write_text(json.dumps({"mcpServers": {"tickets": server}}))
    client.allow("mcp__tickets", enableAllProjectMcpServers=True)
    begin(client, app, "run")
    client.model.script += [[tool("mcp__tickets__file")], "No ticket."]
    app.say("file it")
    assert "tickets 要你填写表单（Which queue?）" in app.card_with("No ticket.").text
    assert client.model.was_told("chose to decline")


def test_the_terminal_in_use_is_told_of_another_that_waits(client, app):
    in_use = client.open()
    waiting = client.interactive("Shall I push?")
    in_use.press("x")
    leave_at(waiting, "Shall I push?")
    in_use.wait_for("另一个会话在等你：shop")
    assert app.messages == []
    in_use.walk_away()
    app.wait(1)
    until(lambda: "另一个会话" not in in_use.screen())


def test_resuming_at_the_desk_stops_the_turn_from_the_phone(client, app):
    client.allow("Bash")
    begin(client, app, "run")
    client.model.script += [bash("touch began; sleep 60"), "At the desk."]
    message = app.tell("work")
    until((client.box.project / "began").exists)
    (transcript,) = client.box.claude.glob("projects/*/*.jsonl")
    terminal = client.open("--resume", transcript.stem, "--permission-mode", "default")
    assert "刚在终端里打开" in app.answers_to(message)[0]
    terminal.wait_for("已经停止")
    app.say("go on")
    terminal.wait_for("At the desk.")


@pytest.mark.parametrize("where", ["terminal", "run"])
def test_a_subscriptions_limits(client, app, where):
    del client.env["ANTHROPIC_API_KEY"]
    login = {"accessToken": "dummy-for-the-scripted-model", "expiresAt": 4e12, "subscriptionType": "max"}
    append(client.box.claude / ".credentials.json", {"claudeAiOauth": {**login, "scopes": ["user:inference"]}})
    resets = int(time.time()) + 3600

    def limit(status, used):
        headers = {"status": status, "reset": resets, "representative-claim": "five_hour"}
        headers.update({"5h-status": status, "5h-reset": resets, "5h-utilization": used})
        return {f"anthropic-ratelimit-unified-{name}": str(value) for name, value in headers.items()}

    client.model.headers = limit("allowed", 0.42)
    begin(client, app, where)
    app.say("more")
    app.card_with("Done.")
    until(lambda: "5 小时额度 42%" in app.ask("/status").text, 5)
    client.model.script.append({**limit("rejected", 1), "retry-after": "3600"})
    app.say("more")
    card = app.card_with("用量已达上限")
    assert time.strftime("将于 %m-%d %H:%M 重置", time.localtime(resets)) in card.text
    assert ("届时 Claude Code 会自动继续" in card.text) == (where == "terminal")


@pytest.mark.parametrize("where", ["terminal", "run"])
def test_stop_ends_the_command_though_words_wait_to_steer(client, app, where):
    client.allow("Bash")
    begin(client, app, where)
    client.model.script += [bash("while :; do echo >> ticks; sleep 0.05; done"), "Waiting."]
    app.tell("work")
    until((ticks := client.box.project / "ticks").exists)
    app.answers_to(app.say("等等，别删"))
    assert app.ask("/stop").text.startswith("已停止")
    time.sleep(0.5)
    size = ticks.stat().st_size
    time.sleep(0.5)
    assert ticks.stat().st_size == size


@pytest.mark.parametrize("where", ["terminal", "run"])
def test_a_conversation_outlives_a_reboot(client, app, where):
    terminal = begin(client, app, where, "en", "plan")
    (record,) = client.box.claude.glob("sessions/*.json") if terminal else [None]
    if record:
        os.kill(int(record.stem), signal.SIGKILL)
    login = {name: value for name, value in client.env.items() if name not in client.box.env}
    client.box.reboot(app, {**login, "ANTHROPIC_BASE_URL": "http://127.0.0.1:9"})
    assert "ANTHROPIC_BASE_URL" in app.ask("go", app.wait(1)).text
    client.box.reboot(app, login)
    client.model.script[:] = ["Back again."]
    assert "plan mode" in app.ask("go", app.wait(1)).text
    app.card_with("Back again.")
    assert "Go on?" in json.dumps(client.model.requests[-1])


def test_the_command_for_the_desk_works_once_the_folder_is_gone(client, app):
    begin(client, app, "run", "en")
    client.box.project.rename(client.box.root / "elsewhere")
    command = app.ask("go", app.wait(1)).text.rpartition("desk: ")[2]
    client.model.script[:] = ["Found it."]
    done = subprocess.run(
        f"{command} -p hello", shell=True, cwd=client.box.home, env=client.env, input=b"", capture_output=True
    )
    assert b"Found it." in done.stdout
    assert "Go on?" in json.dumps(client.model.requests[-1])
