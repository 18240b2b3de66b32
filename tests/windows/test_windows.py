"""Native Windows, as far as Wine can show it: Python for Windows, and the real Claude Code for Windows."""

import json
import re
import socket
import time

import pytest

import isolation
from browser import press
from real_client import DUMMY_KEY, Model
from stand_in import until
from transcripts import tool
from windows.wine import Windows

pytestmark = pytest.mark.isolated


@pytest.fixture
def windows(bare_box):
    if not isolation.is_isolated():  # the test is about to run again where it is
        yield None
        return
    windows = Windows(bare_box.root)
    yield windows
    windows.close()


@pytest.fixture
def model():
    with Model() as model:
        yield model


def install(windows, *arguments):
    process = windows.install(*arguments)
    output = process.communicate(timeout=30)[0].decode()
    assert process.returncode == 0, output
    return output


def install_app(windows, app):
    setup = windows.install("--app", env={"FEISHU_BASE_URL": app.origin, "FEISHU_ACCOUNTS_URL": app.origin})
    app.click(app.wait(), "点一下，完成设置")
    assert "The press arrived" in setup.communicate(timeout=30)[0].decode()
    windows.configure(NOTIFY_LANG="en", NOTIFY_DELAY=0)
    app.messages.clear()


def client_variables(model):
    quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    return {"ANTHROPIC_API_KEY": DUMMY_KEY, "ANTHROPIC_BASE_URL": model.origin, **quiet}


def request(windows):
    return windows.hook("PermissionRequest", tool_name="PowerShell", tool_input={"command": "del 旧的.txt"})


def behaviour(hook):
    return json.loads(hook.stdout.read())["hookSpecificOutput"]["decision"]["behavior"]


def test_the_unit_tests(windows):
    tests = ["test_claude_notify.py", "tests/hook/test_masking.py", "tests/hook/test_needs_input.py"]
    arguments = ["-q", "--tb=short", "-p", "no:cacheprovider", *(f"Z:/mnt/{name}" for name in tests)]
    env = {"PYTHONPATH": r"Z:\opt\pytest", "TEST_QUICK": "1"}
    code, output = windows.run("python", "-B", "-Xutf8", "-m", "pytest", *arguments, env=env)
    assert code == 0, output


def test_a_webhook_from_install_to_uninstall(windows, feishu):
    assert re.search(r"& '.*python\.exe' '.*claude_notify\.py' 'setup'", install(windows))
    assert windows.run("cmd", "/c", r"Z:\mnt\install.cmd", "--webhook", feishu.url, "<NUL")[0] == 0
    windows.configure(NOTIFY_DELAY=0)
    assert windows.hook("Stop", last_assistant_message="继续吗？").wait(30) == 0
    assert "我的 shop" in feishu.wait(2).title
    hook = request(windows)
    press(feishu.wait(3), "allow")
    assert behaviour(hook) == "allow"
    code, report = windows.cli("doctor")
    assert code == 0, report
    assert (
        "要不要" in windows.run("python", r"Z:\mnt\claude_notify.py", "demo", env={"CLAUDE_CONFIG_DIR": r"C:\new"})[1]
    )
    install(windows, "--uninstall")
    assert not (windows.folder / "claude_notify.py").exists()


def test_the_server_and_the_hook_each_want_the_others_password(windows, app):
    install_app(windows, app)
    door = windows.folder / "state/server.sock"
    port, password, answer = door.read_bytes().split()
    for given, expected in ((b"0" * 32, b""), (password, answer)):
        with socket.create_connection(("127.0.0.1", int(port)), 5) as connection:
            connection.sendall(given)
            assert connection.recv(100) == expected
    windows.cli("stop", script="callback_server.py")
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        door.write_bytes(b"%d %s %s" % (stranger.getsockname()[1], password, answer))
        hook = windows.hook("Stop", last_assistant_message="Go on?")
        stranger.settimeout(30)
        with stranger.accept()[0] as connection, connection.makefile("rb") as reader:
            connection.sendall(b"1" * 32)
            assert reader.read() == password
    assert hook.wait(30) == 0
    assert "Go on?" in app.wait().text


def test_a_request_outlives_an_upgrade_and_the_bot_a_reboot(windows, app):
    install_app(windows, app)
    hook, card = request(windows), app.wait()
    assert "del 旧的.txt" in card.text
    (windows.folder / "claude_notify_bot/wording.py").write_text("# of an older version")
    assert "Run" in install(windows, "--autostart")
    windows.hook("Stop", last_assistant_message="Go on?", session_id="other")
    until(lambda: len(app.links) > 1 and app.links[-1].open)
    until(lambda: "1 waiting" in windows.cli("status", script="callback_server.py")[1])
    app.click(card, "Approve")
    assert behaviour(hook) == "allow"

    query = ["reg", "query", r"HKCU\Software\Microsoft\Windows\CurrentVersion\Run", "/v", "claude-notify"]
    command = windows.run(*query)[1].partition("REG_SZ")[2].split()
    assert command[0].endswith("pythonw.exe")
    windows.reboot()
    windows.start(*command)
    until(lambda: len(app.links) > 2 and app.links[-1].open)
    assert "Commands" in app.ask("/help").text
    install(windows, "--no-autostart")
    assert windows.run(*query)[0] == 1


@pytest.mark.parametrize("program", ["claude.exe", "claude.cmd"])
def test_a_card_a_reply_an_approval_and_a_stop_with_the_real_client(windows, app, model, program):
    install_app(windows, app)
    (windows.drive / "claude.cmd").write_bytes(b"@Z:\\opt\\claude\\claude.exe %*\r\n")
    if program == "claude.cmd":
        windows.configure(CLAUDE_COMMAND=r"'C:\claude.cmd'")
    model.script += ["Go on?"]
    windows.run("claude", "-p", "go", "--permission-mode", "default", "--model", "opus", env=client_variables(model))
    assert "Go on?" in app.wait().text

    words = 'write it & echo "%PATH%" > 注入.txt'
    model.script += [
        [tool("Write", file_path=windows.path(windows.project / "结果.txt"), content="one")],
        "See 结果.txt",
    ]
    app.say(words)
    app.click(app.wait(2, 60), "Approve")
    app.click(app.card_with("See 结果.txt"), "📎 结果.txt")
    assert list(until(lambda: app.uploads).values()) == [("结果.txt", b"one")]
    assert model.was_told(json.dumps(words, ensure_ascii=False)[1:-1])
    assert sorted(path.name for path in windows.project.iterdir()) == ["结果.txt"]

    model.script += [lambda request: time.sleep(15) or "Too late."]
    count = len(model.requests)
    app.say("work")
    until(lambda: len(model.requests) > count)
    assert "working" in app.ask("/status").text
    assert "working" in windows.cli("status")[1]
    assert app.ask("/stop").text.startswith("Stopped")


def test_a_reply_enters_an_open_session_through_the_mod(windows, app, model):
    """Wine cannot run the client's terminal, so this is a stream-json session, whose mod is made to listen."""
    install_app(windows, app)
    mod = windows.home / ".claude/skills/feishu-notify/hooks/register.js"
    mod.write_text(mod.read_text().replace("if (e.isInteractive) listen", "listen"))
    streams = ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
    session = windows.start("claude", "-p", *streams, "--permission-mode", "default", env=client_variables(model))
    model.script += ["Go on?", "It entered."]
    session.stdin.write(b'{"type": "user", "message": {"role": "user", "content": "go"}}\n')
    session.stdin.flush()
    card = app.wait()
    until(lambda: "replies reach its terminal" in windows.cli("doctor")[1])
    app.say("请继续", card)
    app.card_with("It entered.")
    assert b"It entered." in session.communicate(timeout=30)[0]
    assert model.was_told("请继续")


def test_an_ended_run_takes_its_children_with_it(windows):
    code = """if True:
        import subprocess, sys, time
        sys.path.insert(0, "Z:/mnt")
        from claude_notify import is_alive
        from claude_notify_bot.claude.system import ProcessTree, login_environment
        child = "import subprocess, sys; print(subprocess.Popen([sys.executable, '-c', 'input()']).pid, flush=True)"
        tree = ProcessTree([sys.executable, "-c", child], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        pid = int(tree.process.stdout.readline())
        print(is_alive(pid), tree.has(pid), tree.has(4))
        tree.end()
        time.sleep(1)
        print(is_alive(pid), login_environment("", "en")["USERPROFILE"])
    """
    assert windows.run("python", "-B", "-c", code)[1].split() == ["True", "True", "False", "False", r"C:\users\root"]
