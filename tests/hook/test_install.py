"""install.sh and the set-up commands."""

import json
import os
import pty
import re
import shutil
import stat
import sys

import pytest

import claude_notify as cn
from sandbox import REPOSITORY, Sandbox
from transcripts import append

THEIRS = {
    "model": "opus",
    "env": {"名字": "值"},
    "hooks": {
        "Stop": [{"hooks": [{"type": "command", "command": "python3 ~/bin/claude_notify.py"}]}],
        "PreToolUse": [{"matcher": "Bash", "hooks": [{"type": "command", "command": "lint"}]}],
    },
}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def snapshot(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@pytest.mark.smoke
def test_a_new_user_gets_a_test_card_that_says_when_cards_come(bare_box, feishu):
    feishu.secret = 'a "b" $c #d'
    bare_box.install("--webhook", f" {feishu.url}\n", "--secret", feishu.secret)
    (card,) = feishu.messages
    assert "60 秒以上" in card.text
    assert "终端空闲 60 秒" in card.text
    assert mode(bare_box.folder / ".env") == 0o600
    assert bare_box.cli("doctor").returncode == 0


def test_installing_twice_changes_nothing(bare_box):
    bare_box.settings.write_text(json.dumps(THEIRS))
    assert "/reload-plugins" in bare_box.install().stdout
    before = snapshot(bare_box.home)
    assert "/reload-plugins" not in bare_box.install().stdout
    assert snapshot(bare_box.home) == before
    assert json.loads(bare_box.settings.read_bytes()) == THEIRS


def plugin_hooks(box):
    return json.loads((box.plugin / "hooks/hooks.json").read_bytes())


@pytest.mark.parametrize("why", ["--settings", "an old client"])
def test_hooks_in_settings_still_come_with_the_mod_and_move_to_the_plugin_later(bare_box, why):
    box = bare_box
    box.client_version("2.1.156" if "old" in why else "2.1.157")
    box.install(*["--settings"] * (why == "--settings"))
    in_settings = json.loads(box.settings.read_bytes())["hooks"]
    assert plugin_hooks(box) == {"hooks": {}, "modules": ["./register.js"]}
    box.client_version("2.1.157")
    box.install()
    assert plugin_hooks(box)["hooks"] == in_settings
    assert json.loads(box.settings.read_bytes()) == {}


def test_the_mod_is_a_relay_of_under_120_lines(box):
    assert len((box.plugin / "hooks/register.js").read_text().splitlines()) < 120


def test_a_provider_switcher_cannot_silence_the_plugin_and_doctor_sees_what_it_did_to_settings(box, feishu):
    switched = json.dumps({"env": {"ANTHROPIC_BASE_URL": "https://gateway.example"}})
    box.settings.write_text(switched)
    assert box.cli("doctor").returncode == 0
    box.cli("install", "--settings")
    box.settings.write_text(switched)
    assert "provider switchers" in box.cli("doctor").stdout


def test_an_event_that_arrives_by_the_plugin_and_by_pasted_hooks_gives_one_card(box, feishu):
    pasted = "python3 ~/.claude/claude-notify/claude_notify.py || true"
    event = box.turn()
    box.run(["sh", "-c", pasted], stdin=event)
    feishu.wait()
    box.fire(event)
    assert len(feishu.messages) == 1


@pytest.mark.parametrize("fault", ["removed", "a stub"])
def test_when_the_python_that_installed_it_goes(bare_box, feishu, fault):
    box = bare_box
    (first := box.root / "first").mkdir()
    (first / "python3").symlink_to(os.path.realpath(sys.executable))
    box.install("--webhook", feishu.url, env={"PATH": f"{first}:{box.env['PATH']}"})
    assert f"{first}/python3 -I" in box.command()[2]
    (first / "python3").unlink()
    if fault == "a stub":
        (first / "python3").write_text("#!/bin/sh\nexit 49\n")
        (first / "python3").chmod(0o755)
    assert box.run(box.command(), stdin=box.turn()).returncode == 0
    assert "Shall I go on?" in feishu.wait(2).text
    without_python = {"PATH": str(first)}
    assert box.run(["/bin/sh", *box.command()[1:]], without_python, box.turn()).returncode == 1
    done = box.run([sys.executable, box.folder / "claude_notify.py", "doctor"], without_python)
    assert "BROKEN Hooks: the hooks' command does not run" in done.stdout


@pytest.mark.parametrize(
    ("path", "settings"),
    [
        (".claude/settings.json", {"disableAllHooks": True}),
        (".claude/settings.local.json", {"enabledPlugins": {"feishu-notify@skills-dir": False}}),
        ("managed/managed-settings.d/10-it.json", {"allowManagedHooksOnly": True}),
    ],
)
def test_doctor_sees_hooks_that_are_switched_off(box, path, settings):
    box.tune(MANAGED_FOLDERS=[str(box.project / "managed")])
    append(box.project / path, settings)
    done = box.cli("doctor")
    assert done.returncode == 1
    assert re.search(f"BROKEN Hooks: .* in {box.project / path}", done.stdout)


def test_a_windows_hook_needs_no_shell(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    entry = cn.hook_entry("StopFailure")
    assert os.path.isfile(entry["command"])
    assert entry["args"][-1] == cn.SCRIPT
    assert cn.is_our_hook(entry)


@pytest.mark.parametrize("theirs", [None, "#!/bin/sh\necho theirs\n"])
def test_the_command_on_path_replaces_nobody_elses(bare_box, theirs):
    box, command = bare_box, bare_box.home / ".local/bin/claude-notify"
    box.install()
    assert not command.exists()
    if theirs:
        append(command, theirs.rstrip()).chmod(0o755)
    box.install(env={"PATH": f"{command.parent}:{box.env['PATH']}"})
    assert box.run([command, "--version"]).stdout.split()[0] == ("theirs" if theirs else "claude-notify")
    box.install("--uninstall")
    assert command.exists() == bool(theirs)
    assert not box.plugin.exists()


def test_uninstall_needs_no_working_server_module(box):
    (box.folder / "callback_server.py").write_text("def (")
    assert box.cli("uninstall").returncode == 0
    assert not box.plugin.exists()


def test_others_settings_a_symlink_and_its_mode_survive(bare_box):
    real = bare_box.root / "dotfiles.json"
    original = b"\xef\xbb\xbf" + json.dumps(THEIRS, indent=4).replace("\n", "\r\n").encode()
    real.write_bytes(original)
    real.chmod(0o640)
    bare_box.settings.symlink_to(real)
    bare_box.install("--settings")
    assert (bare_box.claude / "settings.json.claude-notify.bak").read_bytes() == original
    assert json.loads(real.read_bytes())["hooks"]["Stop"][0] == THEIRS["hooks"]["Stop"][0]
    bare_box.configure(NOTIFY_LANG="en")
    bare_box.install("--uninstall")
    assert bare_box.settings.is_symlink()
    assert mode(real) == 0o640
    assert json.loads(real.read_bytes()) == THEIRS
    assert [path.name for path in bare_box.folder.iterdir()] == [".env", "state"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{\n  "a": 1\n  "b": 2}', "line 3, column 3"),
        (b'{ // mine\n"a": 1}', "line 1, column 3"),
        (b"[]", "must hold a JSON object"),
        (b'{"hooks": {"Stop": {}}}', "map each event to a list"),
        ("{}".encode("utf-16"), "not UTF-8"),
    ],
)
def test_unusable_settings_are_refused_and_left_untouched(bare_box, content, cause):
    bare_box.settings.write_bytes(content)
    done = bare_box.install("--settings", check=False)
    assert done.returncode == 1
    assert bare_box.settings.read_bytes() == content
    assert cause in done.stderr


def test_the_example_registers_the_same_events_works_and_is_replaced_by_install(box, feishu):
    def without_commands(settings):
        return {event: [{**h, "command": ""} for g in groups for h in g["hooks"]] for event, groups in settings.items()}

    installed, example = (
        (box.plugin / "hooks/hooks.json").read_bytes(),
        (REPOSITORY / "settings.example.json").read_bytes(),
    )
    assert without_commands(json.loads(example)["hooks"]) == without_commands(json.loads(installed)["hooks"])
    shutil.rmtree(box.plugin)
    box.settings.write_bytes(example)
    box.fire(box.turn())
    assert len(feishu.messages) == 1
    assert box.cli("doctor").returncode == 0
    box.install()
    assert json.loads(box.settings.read_bytes()) == {}
    assert (box.plugin / "hooks/hooks.json").read_bytes() == installed


def test_odd_paths_and_claude_config_dir(tmp_path, feishu):
    with Sandbox(tmp_path.resolve() / "我的 it's $HOME") as box:
        box.claude = box.root / "配 置"
        box.folder, box.plugin = box.claude / "claude-notify", box.claude / "skills/feishu-notify"
        box.env["CLAUDE_CONFIG_DIR"] = str(box.claude)
        box.install("--webhook", feishu.url)
        box.fire(box.turn(), {"PATH": "/bin"})
        assert len(feishu.messages) == 2
        assert "bin/python3' -I -S" in box.command()[2]
        assert list((box.home / ".claude").iterdir()) == [box.transcript.parents[1]]


def test_a_virtualenvs_python_is_not_registered(bare_box):
    bare_box.run([sys.executable, "-m", "venv", "--without-pip", "env"])
    bare_box.install(env={"PATH": f"{bare_box.project}/env/bin:{bare_box.env['PATH']}"})
    assert (bare_box.project / "env/bin/python3").exists()
    assert str(bare_box.project) not in bare_box.command()[2]


def test_setup_keeps_the_rest_of_env(box, feishu):
    (box.folder / ".env").write_text("# mine\nexport FEISHU_WEBHOOK_URL=https://old.example\nNOTIFY_LANG=en")
    assert box.cli("setup", "--webhook", feishu.url).returncode == 0
    assert (box.folder / ".env").read_text() == f"# mine\nFEISHU_WEBHOOK_URL={feishu.url}\nNOTIFY_LANG=en\n"
    assert "a quicker one that asks nothing stays silent" in feishu.messages[0].text


@pytest.mark.parametrize("url", ["", "open.feishu.cn/hook", "file:///etc/passwd", "https://a.example/\nB=1"])
def test_what_is_no_webhook_is_refused_before_anything_changes(bare_box, url):
    done = bare_box.install("--webhook", url, check=False)
    assert done.returncode == 1
    assert not bare_box.plugin.exists()
    assert "not a webhook" in done.stderr


def test_setup_reports_a_test_card_that_fails(box, feishu):
    done = box.cli("setup", "--webhook", feishu.url + "x")
    assert done.returncode == 1
    assert "webhook URL is wrong" in done.stderr


def test_install_asks_on_a_terminal(bare_box, feishu):
    master, slave = pty.openpty()
    process = bare_box.start([REPOSITORY / "install.sh"], stdin=slave)
    os.write(master, feishu.url.encode() + b"\n")
    said = b""
    while b"Signing secret" not in said:
        said += process.stderr.read1() or pytest.fail("it did not ask")
    os.write(master, b"\n")
    feishu.wait()
    os.write(master, b"\n")  # no thinking
    assert process.wait(30) == 0
    assert len(feishu.messages) == 1
    os.close(master)
    os.close(slave)


def test_demo_without_and_with_feishu(bare_box, feishu):
    demo = ["python3", "-B", REPOSITORY / "claude_notify.py", "demo"]
    shown = bare_box.run(demo).stdout
    assert all(part in shown for part in ("思考过程", "答复", "要不要我顺便更新文档？", "用时 2 分"))
    assert list(bare_box.claude.iterdir()) == []
    assert bare_box.run(demo, {"FEISHU_WEBHOOK_URL": feishu.url}).returncode == 0
    assert "要不要我顺便更新文档？" in feishu.messages[0].text


def test_doctor_names_what_is_broken(box, feishu):
    box.fire(box.turn("Done."))
    box.configure(NOTIFY_LANG="fr", CALLBACK_SERVER_URL="https://tunnel.example")
    hooks = box.plugin / "hooks/hooks.json"
    hooks.write_text(hooks.read_text().replace("python3", "gone"))
    feishu.keyword = "alarm"
    done = box.cli("doctor")
    assert done.returncode == 1
    named = [
        "NOTIFY_LANG in",
        "needs a fixed CALLBACK_SERVER_PORT",
        "gone",
        "showThinkingSummaries",
        "its keywords",
        "asks nothing",
    ]
    assert [part for part in named if part not in done.stdout] == []
    assert feishu.url not in done.stdout


def test_help_and_version(box):
    assert "doctor" in box.cli("--help").stdout
    assert box.cli("--version").stdout.startswith("claude-notify 0.")
    assert "--uninstall" in box.install("--help").stdout
