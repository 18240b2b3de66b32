"""install.sh and the set-up commands."""

import json
import os
import pty
import stat
import sys

import pytest

from sandbox import REPOSITORY, Sandbox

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


def test_a_new_user_gets_a_test_card_that_says_when_cards_come(bare_box, feishu):
    feishu.secret = 'a "b" $c #d'
    bare_box.install("--webhook", f" {feishu.url}\n", "--secret", feishu.secret)
    (card,) = feishu.messages
    assert "60 秒以上" in card.text
    assert "终端空闲 60 秒" in card.text
    assert mode(bare_box.folder / ".env") == 0o600
    assert bare_box.cli("doctor").returncode == 0


def test_installing_twice_changes_nothing(box):
    settings = json.loads(box.settings.read_bytes())
    settings["hooks"]["Stop"] += THEIRS["hooks"]["Stop"]
    box.settings.write_text(json.dumps(settings))
    before = snapshot(box.home)
    assert "already registered" in box.install().stdout
    assert snapshot(box.home) == before


def test_others_settings_a_symlink_and_its_mode_survive(bare_box):
    real = bare_box.root / "dotfiles.json"
    original = b"\xef\xbb\xbf" + json.dumps(THEIRS, indent=4).replace("\n", "\r\n").encode()
    real.write_bytes(original)
    real.chmod(0o640)
    bare_box.settings.symlink_to(real)
    bare_box.install()
    assert (bare_box.claude / "settings.json.claude-notify.bak").read_bytes() == original
    assert json.loads(real.read_bytes())["hooks"]["Stop"][0] == THEIRS["hooks"]["Stop"][0]
    bare_box.configure(NOTIFY_LANG="en")
    bare_box.install("--uninstall")
    assert (bare_box.settings.is_symlink(), mode(real), json.loads(real.read_bytes())) == (True, 0o640, THEIRS)
    assert [path.name for path in bare_box.folder.iterdir()] == [".env"]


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
    done = bare_box.install(check=False)
    assert (done.returncode, bare_box.settings.read_bytes()) == (1, content)
    assert cause in done.stderr


def test_the_example_registers_the_same_events_works_and_is_replaced_by_install(box, feishu):
    def without_commands(settings):
        return {event: [{**h, "command": ""} for g in groups for h in g["hooks"]] for event, groups in settings.items()}

    installed, example = box.settings.read_bytes(), (REPOSITORY / "settings.example.json").read_bytes()
    assert without_commands(json.loads(example)["hooks"]) == without_commands(json.loads(installed)["hooks"])
    box.settings.write_bytes(example)
    box.fire(box.turn())
    assert len(feishu.messages) == 1
    assert box.cli("doctor").returncode == 0
    box.install()
    assert box.settings.read_bytes() == installed


def test_odd_paths_and_claude_config_dir(tmp_path, feishu):
    with Sandbox(tmp_path.resolve() / "我的 it's $HOME") as box:
        box.claude = box.root / "配 置"
        box.folder, box.settings = box.claude / "claude-notify", box.claude / "settings.json"
        box.env["CLAUDE_CONFIG_DIR"] = str(box.claude)
        box.install("--webhook", feishu.url)
        box.fire(box.turn(), {"PATH": "/bin"})
        assert len(feishu.messages) == 2
        assert "bin/python3' -I -S" in box.command()[2]
        assert not (box.home / ".claude/settings.json").exists()


def test_a_virtualenvs_python_is_not_registered(bare_box):
    bare_box.run([sys.executable, "-m", "venv", "--without-pip", "env"])
    bare_box.install(env={"PATH": f"{bare_box.project}/env/bin:/usr/bin:/bin"})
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
    assert (done.returncode, bare_box.settings.exists()) == (1, False)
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
    assert (process.wait(30), len(feishu.messages)) == (0, 1)
    os.close(master)
    os.close(slave)


def test_demo_without_and_with_feishu(bare_box, feishu):
    demo = ["python3", "-B", REPOSITORY / "claude_notify.py", "demo"]
    shown = bare_box.run(demo).stdout
    assert all(part in shown for part in ("思考过程", "答复", "要不要我顺便更新文档？", "用时 2m 3"))
    assert list(bare_box.claude.iterdir()) == []
    assert bare_box.run(demo, {"FEISHU_WEBHOOK_URL": feishu.url}).returncode == 0
    assert "要不要我顺便更新文档？" in feishu.messages[0].text


def test_doctor_names_what_is_broken(box, feishu):
    box.fire(box.turn("Done."))
    box.configure(NOTIFY_LANG="fr", CALLBACK_SERVER_URL="https://tunnel.example")
    box.settings.write_text(box.settings.read_text().replace("bin/python3", "bin/gone"))
    feishu.keyword = "alarm"
    done = box.cli("doctor")
    assert done.returncode == 1
    named = ["NOTIFY_LANG in", "needs a fixed CALLBACK_SERVER_PORT", "bin/gone", "its keywords", "asks nothing"]
    assert [part for part in named if part not in done.stdout] == []
    assert feishu.url not in done.stdout


def test_help_and_version(box):
    assert "doctor" in box.cli("--help").stdout
    assert box.cli("--version").stdout.startswith("claude-notify 0.")
    assert "--uninstall" in box.install("--help").stdout
