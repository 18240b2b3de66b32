"""The bot is there: at login, on a Mac that would sleep, and once for each app."""

import fcntl
import json
import os
import plistlib
import shutil
import subprocess
import sys
import time

import pytest

from claude_notify_bot.autostart import launch_agent
from sandbox import HEADLESS, SESSION, Desk, decision
from stand_in import until

pytestmark = pytest.mark.settings(NOTIFY_DELAY=0)
UNITS = ".config/systemd/user"


def test_with_an_app_it_stays_when_idle_and_leaves_once_the_app_is_gone(box, app):
    box.tune(LINGER_SECONDS=0)
    box.server("--at-login")
    time.sleep(1)
    assert "Commands" in app.ask("/help").text
    until((last_card := box.folder / "state/marks/last-card").exists)  # it is written after Feishu has the answer
    (box.folder / ".env").write_text("")
    box.settle()
    last_card.unlink()
    until(lambda: not box.processes())


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("removal", [["install", "--no-autostart"], ["uninstall"]])
def test_the_unit_is_valid_starts_the_bot_and_is_removed(box, app, removal):
    box.tune(SYSTEMD_SIGN="/")
    assert "install --autostart" in box.cli("doctor").stdout
    box.cli("install")
    assert not (box.home / UNITS).exists()
    assert "starts at login" in box.cli("install", "--autostart").stdout
    unit = box.home / UNITS / "default.target.wants/claude-notify.service"
    verified = box.run(["systemd-analyze", "verify", "--user", unit], {"XDG_RUNTIME_DIR": str(box.root)})
    assert verified.returncode == 0
    assert verified.stderr == ""
    assert "loginctl enable-linger" in box.cli("doctor", env={"SSH_CONNECTION": "a b c d"}).stdout
    box.kill()
    until(lambda: not any(link.open for link in app.links))
    words = unit.read_text().partition("ExecStart=")[2].splitlines()[0]
    assert subprocess.run(["sh", "-c", words], env={"HOME": str(box.home)}, check=False).returncode == 0
    assert "Commands" in app.ask("/help").text
    box.cli(*removal)
    assert list((box.home / UNITS).rglob("*.service")) == []


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have one")
def test_without_a_service_manager_it_says_so(box, app):
    box.tune(SYSTEMD_SIGN="/nowhere")
    done = box.cli("install", "--autostart")
    assert done.returncode == 1
    assert "No service manager" in done.stderr
    assert not (box.home / UNITS).exists()


@pytest.mark.parametrize("answer", ["y", ""])
def test_setup_offers_it_on_a_terminal(box, app, answer):
    box.tune(SYSTEMD_SIGN="/")
    keyboard, terminal = os.openpty()
    setup = box.start(["python3", box.folder / "claude_notify.py", "setup", "--app"], stdin=terminal)
    os.write(keyboard, f"{answer}\nn\n".encode())
    app.click(app.wait(), "Press to finish the set-up")
    assert b"Start it at login?" in setup.communicate(timeout=30)[0]
    os.close(keyboard)
    os.close(terminal)
    assert ("the bot starts at login" in box.cli("doctor").stdout) == bool(answer)


def test_the_launch_agent_lets_the_server_outlive_its_command():
    agent = plistlib.loads(launch_agent("claude-notify", ["/bin/sh", "-c", "a <b> & '中'"]))
    assert agent["ProgramArguments"][2] == "a <b> & '中'"
    assert agent["RunAtLoad"] is agent["AbandonProcessGroup"] is True


@pytest.fixture
def awake(box):
    """Lists the stand-ins for `caffeinate` that run."""
    (program := box.root / "bin/claude-caffeinate").write_text(f"#!{sys.executable}\nimport time; time.sleep(60)")
    program.chmod(0o755)
    box.tune(CAFFEINATE=str(program), VIGIL_SECONDS=0.05)
    return lambda: box.processes("caffeinate -s -w")


def test_one_caffeinate_lasts_while_anything_waits(box, app, awake):
    box.fire(box.turn("Go on?"), HEADLESS)
    hook = box.ask(box.request(command="make") | {"session_id": "other"})
    card = app.wait(2)
    assert len(until(awake)) == 1
    box.turn("Done.", seconds=0)
    time.sleep(0.3)
    assert awake()
    app.click(card, "Approve")
    assert decision(hook)["behavior"] == "allow"
    until(lambda: not awake())


def test_it_lasts_no_longer_than_the_setting(box, app, awake):
    box.configure(NOTIFY_KEEP_AWAKE=2)
    box.ask(box.request(command="make"))
    until(awake)
    until(lambda: not awake(), 5)
    assert box.status()["waiting"] == 1


def test_another_host_with_this_home_is_named_at_once(box, app):
    (box.folder / "state").mkdir(exist_ok=True)
    with (box.folder / "state/server.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        print(json.dumps({"host": "login-2"}), file=lock, flush=True)
        assert box.fire(box.request(command="make"), Desk(box).env) == ""
        assert "The bot runs on login-2" in app.wait().text
        assert app.wait().buttons == {}
        assert "BROKEN Buttons: the server runs on login-2" in box.cli("doctor").stdout
        assert "login-2" in box.server("status").stdout
    box.ask(box.request(command="make again"))
    assert "Approve" in app.card_with("make again").buttons


def test_of_two_profiles_one_listens_and_the_other_says_who(box, app):
    second = {**HEADLESS, "CLAUDE_CONFIG_DIR": str(box.home / "work profile")}
    box.fire(box.turn(), HEADLESS)
    box.fire(box.turn("Second?"), second)
    card = app.card_with("Second?")
    assert f":{box.claude}, so this session takes no" in card.text
    assert f"CLAUDE_CONFIG_DIR='{box.home}/work profile' claude --resume {SESSION}" in card.text
    assert f":{box.claude}" in box.cli("doctor", env=second).stdout.partition("BROKEN Buttons")[2]
    assert sum(link.open for link in app.links) == 1
    box.server("stop")
    box.fire(box.turn("Again?"), second)
    assert box.reply_to(app, app.card_with("Again?"))["env"]["CLAUDE_CONFIG_DIR"] == second["CLAUDE_CONFIG_DIR"]
