"""From ./install.sh --app to the chat and back, with the real Claude Code client and default settings."""

import json
import os
import re
import signal
import subprocess
import time

import pytest

from fake_feishu import tagged
from real_client import DIALOG, Model, bash, chat_client, leave_at
from stand_in import until
from transcripts import append, tool

pytestmark = pytest.mark.isolated


@pytest.fixture
def client(app, bare_box):
    with chat_client(bare_box, app) as client:
        yield client


def listening_ports():
    """Every one in this network namespace."""
    lines = subprocess.run(["ss", "-Hltn"], capture_output=True, text=True, check=True).stdout.splitlines()
    return {int(line.split()[3].rpartition(":")[2]) for line in lines}


@pytest.mark.parametrize("variable", ["TEST_CLAUDE_BIN", "TEST_FIRST_MOD_CLAUDE_BIN"])
def test_approve_answer_and_reply_in_one_conversation(app, bare_box, variable):
    box = bare_box
    options = [{"label": name, "description": name} for name in ("SQLite", "Postgres")]
    question = {"question": "Which DB?", "header": "DB", "options": options, "multiSelect": False}
    script = [bash("touch approved"), [tool("AskUserQuestion", questions=[question])], "Shall I push?"]
    with chat_client(box, app, variable) as client:
        assert client.run("plugin", "validate", "--strict", box.plugin).returncode == 0
        terminal = client.interactive(*script, bash("touch pushed"), "Pushed.", "You are welcome.")
        leave_at(terminal, DIALOG)
        card = app.wait(1)
        assert listening_ports() == {app.server_address[1], client.model.server_address[1]}
        app.click(card, "批准运行")
        app.click(app.wait(2), "Postgres")
        asking = app.wait(3)
        terminal.tmux("send-keys", "-l", "half a draft")
        terminal.wait_for("half a draft")
        app.tell("yes, 推送吧", asking)
        assert "touch pushed" in app.wait(4).text  # at once, though a key has just been pressed
        app.click(app.wait(4), "批准运行")
        assert "Pushed." in app.wait(5).text
        terminal.wait_for("Pushed.")
        assert "❯ yes, 推送吧" in terminal.screen()
        assert asking.title.startswith("已回复")
        terminal.press("Enter")
        terminal.wait_for("You are welcome.")
        told = (r"\"Which DB?\"=\"Postgres\"", "Shall I push?", "yes, 推送吧", "Pushed.", "half a draft")
        assert [words for words in told if words not in client.last_request()] == []
        assert len(list(box.claude.glob("projects/*/*.jsonl"))) == 1
        assert len(app.cards) == 5
        assert "replies reach its terminal" in box.cli("doctor").stdout


def test_a_client_without_mods_gets_cards_and_its_replies_run_in_a_fork(app, bare_box):
    with chat_client(bare_box, app, "TEST_OLD_CLAUDE_BIN") as client:
        terminal = client.interactive("Shall I push?", "Pushed.", "You are welcome.", mode="acceptEdits")
        leave_at(terminal, "Shall I push?")
        message = app.say("yes", app.wait(1))  # it is queued first if the turn is slow to end
        (receipt,) = until(lambda: [text for text in app.answers_to(message) if text.startswith("已发给")])
        assert "权限模式：手动审批" in receipt
        assert "/reload-plugins" in receipt
        assert "Pushed." in app.wait(2).text
        app.say("thanks", app.wait(1))
        assert "You are welcome." in app.wait(3).text
        assert "Pushed." in client.last_request()
        assert "Pushed." not in terminal.screen()


def test_an_open_session_takes_the_plugin_at_reload_and_a_switcher_cannot_remove_it(client, app):
    box = client.box
    box.cli("uninstall")
    terminal = client.open("--permission-mode", "default")
    box.install()
    terminal.type("/reload-plugins")
    until(lambda: box.status().get("bridges"))
    box.settings.write_text("{}")
    client.model.script += ["Shall I push?", "Pushed."]
    terminal.type("go")
    leave_at(terminal, "Shall I push?")
    app.say("yes", app.wait(1))
    terminal.wait_for("Pushed.")
    terminal.type("/exit")
    until(lambda: not box.processes("--bridge"))


def test_a_reply_waits_for_a_dialog_and_runs_in_the_live_mode(client, app):
    def write_once_told(request):
        """The reply enters the same turn or the next, as it beats the command's end or not."""
        if re.search(r'("|\\n)1("|\\n)', json.dumps(json.loads(request)["messages"][-2:])):
            return [tool("Write", file_path="a", content="a")]
        client.model.script.append(write_once_told)
        return "Made."

    terminal = client.interactive("Go on?", bash("git init"), write_once_told, mode="acceptEdits")
    leave_at(terminal, "Go on?")
    card = app.wait(1)
    terminal.type("next")
    terminal.wait_for(DIALOG)
    assert app.ask("1", card).text.startswith("已排队")
    terminal.wait_for(DIALOG)
    terminal.press("Enter")
    assert until((client.box.project / "a").exists)
    terminal.wait_for("Done.")
    terminal.press("BTab")
    terminal.wait_for("plan mode on")
    assert " · 计划模式" in app.ask("/status").text
    terminal.type("/exit")
    until(lambda: not client.box.processes("--bridge"))
    time.sleep(1)
    assert "权限模式：计划模式" in app.ask("go on", card).text


def test_after_esc_the_owner_is_told_and_nothing_is_forked(client, app):
    client.allow("Bash")
    terminal = client.interactive("Go on?", bash("sleep 60"))
    leave_at(terminal, "Go on?")
    card = app.wait(1)
    terminal.type("next")
    until(lambda: len(client.model.requests) == 2)
    time.sleep(1)
    terminal.press("Escape")
    terminal.wait_for("Interrupted")
    assert "要在那里输入一次" in app.ask("/status").text
    assert "没有接收" in app.ask("go on", card).text
    assert len(client.model.requests) == 2


def test_commands_paths_and_clear_in_a_terminal(client, app):
    box = client.box
    append(box.claude / "commands/greet.md", "Say hello to $ARGUMENTS")
    terminal = client.interactive("First conversation?", "Looked.", "Hello.")
    leave_at(terminal, "First conversation?")
    card = app.wait(1)
    app.say("/etc/hosts is wrong", card)
    assert "Looked." in app.wait(2).text
    assert "`/etc/hosts` is wrong" in client.last_request()
    app.say("/greet Li", card)
    assert "Hello." in app.wait(3).text
    assert "Say hello to Li" in client.last_request()
    assert "面板" in app.ask("/config", card).text
    assert "执行 /compact" in app.ask("/compact", card).text
    (first,) = box.claude.glob("projects/*/*.jsonl")
    until(lambda: "compact_boundary" in first.read_text())
    cleared = app.ask("/clear", card)
    assert "执行 /clear" in cleared.text
    client.model.script[:] = ["In the old one.", "In the new one."]
    app.say("to the old card", card)
    assert first.stem in app.card_with("In the old one.").text
    app.say("to the receipt", cleared)
    terminal.wait_for("In the new one.")
    assert "to the old card" not in client.last_request() + terminal.screen()


def sleeps(seconds):
    listing = subprocess.run(["ps", "-A", "-o", "args="], capture_output=True, text=True).stdout
    return f"sleep {seconds}" in listing.splitlines()


@pytest.mark.parametrize("where", ["terminal", "run"])
def test_status_and_stop(client, app, where):
    client.allow("Bash")
    earlier, running = (f"{seconds}.{os.getpid()}" for seconds in (100, 101))
    server = [tool("Bash", command=f"sleep {earlier}", description="Serve", run_in_background=True)]
    script = [server, "Serving.", bash(f"sleep {running}"), bash("touch never")]
    if where == "terminal":
        leave_at(client.interactive("Go on?", *script), "Go on?")
    else:
        client.headless("Go on?", *script).wait(60)
    app.say("serve", card := app.wait(1))
    assert "Serving." in app.wait(2).text
    app.say("work", card)
    until(lambda: sleeps(running))
    assert until(lambda: "工作中 (Bash)" in app.ask("/status").text)
    app.answers_to(queued := app.say("/compact", card))
    assert app.ask("/stop").text.startswith("已停止")
    until(lambda: not sleeps(running), 2)
    assert sleeps(earlier)
    assert "/stop" in app.answers_to(queued, 2)[1]
    client.model.script[:] = ["Still here."]
    app.say("hello", card)
    assert "Still here." in app.wait(3).text
    assert not (client.box.project / "never").exists()
    if where == "run":
        client.box.server("stop")
        for pid in client.box.processes("bin/claude"):
            os.kill(pid, signal.SIGTERM)
        until(lambda: not sleeps(earlier))


def test_new_a_picture_what_changed_and_commands_in_a_run(client, app):
    box = client.box
    subprocess.run(["git", "init", "-q"], cwd=box.project, env=box.env, check=True)
    client.headless("Hello.").wait(60)
    app.files["i"] = ("image", b"a picture")
    client.model.script += [[tool("Write", file_path=str(box.project / "a.txt"), content="new line")], "Which next?"]
    post = {"content": [[{"tag": "text", "text": "/new shop make it so"}, {"tag": "img", "image_key": "i"}]]}
    app.say(post, message_type="post")
    app.click(app.wait(1), "批准")
    assert f"Attached: {box.folder}/files/" in client.last_request()
    card = app.wait(2)
    assert "修改的文件：a.txt" in card.text
    assert f"cd {box.project} && claude --resume" in card.text
    assert "+new line" in app.ask("/diff", card).text
    assert "已切换到模型 sonnet" in app.ask("/model sonnet", card).text
    app.say("this one")
    assert "Done." in app.wait(3).text
    assert "sonnet" in client.model.requests[-1]["model"]
    assert "make it so" in client.last_request()
    assert "执行 /compact" in app.ask("/compact", card).text


def test_a_background_session_gets_buttons_and_keeps_its_limits(client, app):
    client.allow(env={name: value for name, value in client.env.items() if name.startswith(("ANTHROPIC", "CLAUDE"))})
    client.box.configure(NOTIFY_DELAY=0)
    client.model.script += [[tool("Read", file_path="/etc/passwd")], "Go on?", "Went on."]
    started = client.run("--bg", "--permission-mode", "default", "--disallowedTools=Bash", "go")
    try:
        app.click(app.wait(1, 60), "批准运行")
        app.say("yes", app.wait(2))
        assert "Went on." in app.wait(3).text
        assert "Bash" not in [each["name"] for each in client.model.requests[-1]["tools"]]
    finally:
        client.run("stop", re.search(r"\b[0-9a-f]{8}\b", started.stdout)[0])
        client.run("daemon", "stop", "--any")
    assert "未执行" in app.ask("again", app.wait(3)).text


def test_an_sdk_host_that_approves_in_its_own_dialog_closes_the_card(client, app):
    client.box.configure(NOTIFY_DELAY=0)
    client.model.script.append(bash("touch a"))
    streams = ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
    command = [client.binary, "-p", *streams, "--permission-prompt-tool", "stdio"]
    host = client.box.start(command, {**client.env, "CLAUDE_CODE_ENTRYPOINT": "sdk-ts"}, text=True)
    print(json.dumps({"type": "user", "message": {"role": "user", "content": "go"}}), file=host.stdin, flush=True)
    asked = next(message for message in map(json.loads, host.stdout) if message["type"] == "control_request")
    card = app.wait(1)
    assert "批准运行" in card.buttons
    answer = {"behavior": "allow", "updatedInput": asked["request"]["input"]}
    response = {"subtype": "success", "request_id": asked["request_id"], "response": answer}
    print(json.dumps({"type": "control_response", "response": response}), file=host.stdin, flush=True)
    until(lambda: card.patches)
    assert card.title.startswith("已在终端处理")


def test_answers_in_the_terminal_close_the_cards(client, app):
    terminal = client.interactive(bash("touch a"), bash("touch b"))
    for count, key, outcomes in ((1, "Enter", "已在终端处理"), (2, "Escape", ("已在终端处理", "已结束"))):
        until(lambda count=count: len(client.model.requests) == count)
        leave_at(terminal, DIALOG)
        card = app.wait(count)
        terminal.press(key)
        until(lambda card=card: card.patches)
        assert card.title.startswith(outcomes)
        assert card.buttons == {}


def test_the_mod_closes_a_request_the_moment_it_is_answered(client, app):
    client.box.tune(POLL_SECONDS=100)  # so that nothing else would notice
    client.box.configure(NOTIFY_DELAY=0)
    terminal = client.interactive(bash("python3 -c 'import time; time.sleep(40)'"))
    terminal.wait_for(DIALOG)
    card = app.wait()
    terminal.press("Enter")
    until(lambda: card.patches)
    assert card.title.startswith("已在终端处理")


def test_a_reply_keeps_its_sessions_gateway_and_limits(client, app):
    client.headless("First?").wait(60)
    app.wait(1)
    with Model() as other:
        other.script = ["Second?", bash("touch never"), "Could not.", 500]
        options = ["--permission-mode", "acceptEdits", "--disallowedTools", "Bash"]
        client.headless(options=options, env={"ANTHROPIC_BASE_URL": other.origin}).wait(60)
        card = app.wait(2)
        app.say("go on", card)
        assert "Could not." in app.wait(3).text
        assert app.wait(3).text.split()[-1] == card.text.split()[-1]
        assert "Bash" not in [each["name"] for each in other.requests[-1]["tools"]]
        assert len(client.model.requests) == 1
        assert list(client.box.project.iterdir()) == []
        app.say("once more", card)
        assert "模型服务出错" in app.wait(4).text


def test_settings_that_name_another_gateway_would_win_so_nothing_runs(client, app):
    client.headless("First?").wait(60)
    card = app.wait(1)
    with Model() as other:
        client.box.settings.write_text(json.dumps({"env": {"ANTHROPIC_BASE_URL": other.origin}}))
        assert "ANTHROPIC_BASE_URL 已经变了" in app.answers_to(app.say("go on", card))[0]
        assert other.requests == []
        client.headless().wait(60)
        assert len(other.requests) == 1
        other.script = ["Second?", "Went on."]
        client.headless().wait(60)
        app.say("go on", app.wait(2))
        assert "Went on." in app.wait(3).text


def test_a_run_keeps_its_request_through_an_upgrade_and_a_terminal_its_replies_through_a_kill(app, bare_box):
    box = bare_box
    with chat_client(box, app) as client:
        terminal = client.interactive("Shall I push?", "Pushed.", bash("touch new"), "Made it.", bash("touch never"))
        leave_at(terminal, "Shall I push?")
        asking = app.wait(1)
        box.settle()
        app.write("push it", asking)
        box.kill_server()
        app.card_with("Pushed.")

        app.say("/new shop make a file")
        request, old = app.card_with("touch new"), app.link()
        box.tune(TICK_SECONDS=0.5)  # as an upgrade changes the files
        box.fire(box.event("Notification", session_id="other"))
        app.click(request, "批准运行")
        app.card_with("Made it.")
        assert (box.project / "new").exists()
        until(lambda: not old.open)

        app.say("go on", asking)
        request = app.card_with("touch never")
        assert app.ask("/stop", request).text.startswith("已停止")
        assert "这一轮已被停止" in until(lambda: request.patches and request.text)


def test_a_run_gives_its_request_up_when_the_server_is_killed(client, app):
    client.headless("Shall I go on?", bash("touch never"), "It was not approved.").wait(60)
    app.say("yes", app.wait(1))
    request = app.card_with("touch never")
    client.box.settle()
    client.box.kill_server()
    until(lambda: request.patches)
    assert tagged(request, "button") == []
    assert not (client.box.project / "never").exists()
