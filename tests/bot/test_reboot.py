"""Conversations after a reboot, when only their records are left."""

import json
import os
import subprocess

import pytest

from sandbox import HEADLESS, SESSION
from stand_in import until

pytestmark = pytest.mark.settings(NOTIFY_DELAY=0)
GATEWAY = {"ANTHROPIC_BASE_URL": "https://gateway.example", "ANTHROPIC_AUTH_TOKEN": "old-key"}


def reboot_after_a_card(box, app, session_had, login_has, more=""):
    box.fire(box.turn() | {"permission_mode": "plan"}, {**HEADLESS, **session_had})
    card = app.wait()
    box.reboot(app, login_has, more)
    return card


def test_a_reply_runs_with_the_login_shells_key_and_none_was_on_disk(box, app):
    box.fire(box.turn() | {"permission_mode": "plan"}, {**HEADLESS, **GATEWAY})
    assert box.files_holding("old-key") == box.files_holding("gateway.example") == []
    box.reboot(app, {**GATEWAY, "ANTHROPIC_AUTH_TOKEN": "new-key"}, "printf 'Welcome, with no newline'")
    run = box.reply_to(app, app.wait())
    assert run["session"] == SESSION
    assert run["env"]["ANTHROPIC_AUTH_TOKEN"] == "new-key"
    assert "plan" in run["arguments"]
    assert "Did: go" in app.wait(2).text
    assert set(box.files_holding("new-key")) == {".profile", "runs.jsonl"}


def test_a_record_holds_the_path_keyed_digests_and_of_a_key_only_that_there_was_one(box, app):
    def recorded(key):
        box.fire(box.turn(), {**HEADLESS, **GATEWAY, "ANTHROPIC_AUTH_TOKEN": key})
        (path,) = until(lambda: list(box.folder.glob("state/sessions/[!.]*")))
        box.kill()
        traces = json.loads(path.read_bytes())["traces"]
        path.unlink()
        return traces

    first, second = recorded("one-key"), recorded("another-key")
    assert first["kept"]["PATH"] == box.env["PATH"]
    assert first == second
    (box.folder / "state/digest-key").unlink()
    assert recorded("one-key")["guards"]["ANTHROPIC_BASE_URL"] != first["guards"]["ANTHROPIC_BASE_URL"]


@pytest.mark.parametrize(
    ("session_had", "login_has", "named"),
    [
        (GATEWAY, {**GATEWAY, "ANTHROPIC_BASE_URL": "https://other.example"}, "ANTHROPIC_BASE_URL"),
        ({}, {"ANTHROPIC_API_KEY": "pay-per-token"}, "ANTHROPIC_API_KEY"),
        ({"CLAUDE_CODE_USE_BEDROCK": "1"}, {}, "CLAUDE_CODE_USE_BEDROCK"),
        ({"https_proxy": "http://127.0.0.1:9"}, {}, "https_proxy"),
        ({"CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1"}, {}, "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS"),
    ],
)
def test_a_variable_that_has_changed_is_named_and_nothing_runs(box, app, session_had, login_has, named):
    told = app.ask("go", reboot_after_a_card(box, app, session_had, login_has)).text
    assert "Not run" in told
    assert named in told
    assert f"claude --resume {SESSION}" in told
    assert box.runs == []


def test_a_gateway_from_claude_codes_settings_counts_as_unchanged(box, app):
    box.settings.write_text(json.dumps({"env": GATEWAY}))
    assert box.reply_to(app, reboot_after_a_card(box, app, GATEWAY, {}))["session"] == SESSION


@pytest.mark.parametrize("fault", ["sleep 60", "exit 1"])
def test_a_login_shell_that_fails_is_named(box, app, fault):
    box.tune(LOGIN_SECONDS=0.5)
    assert "/bin/sh gave none" in app.ask("go", reboot_after_a_card(box, app, {}, {}, fault)).text
    (box.home / ".profile").write_text("")
    assert box.reply_to(app, app.wait())["session"] == SESSION


def test_the_commands_work_from_the_records(box, app):
    subprocess.run(["git", "init", "-q"], cwd=box.project, env=box.env, check=True)
    (box.project / "notes.txt").write_text("hello")
    card = reboot_after_a_card(box, app, {}, {})
    assert "notes.txt" in app.ask("/diff", card).text
    assert len(app.ask("/sessions").buttons) == 1
    app.say("/file notes.txt", card)
    assert list(until(lambda: app.uploads).values()) == [("notes.txt", b"hello")]
    assert box.reply_to(app, None, "/new shop begin")["prompt"] == "begin"


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs /proc")
def test_a_process_id_from_before_the_reboot_is_no_open_terminal(box, app):
    card = reboot_after_a_card(box, app, {}, {})
    (box.claude / "sessions").mkdir(exist_ok=True)
    record = {"sessionId": SESSION, "status": "busy", "procStart": "1"}
    (box.claude / f"sessions/{os.getpid()}.json").write_text(json.dumps(record))
    assert box.reply_to(app, card)["session"] == SESSION
