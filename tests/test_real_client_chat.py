"""From ./install.sh --app to the chat and back, with the real Claude Code client and default settings."""

import json
import subprocess

import pytest

from real_client import DIALOG, Client, Model, bash, leave_at
from sandbox import REPOSITORY
from stand_in import until
from transcripts import tool

pytestmark = pytest.mark.isolated


@pytest.fixture
def client(app, bare_box):
    client = Client(bare_box)
    addresses = {"FEISHU_BASE_URL": app.origin, "FEISHU_ACCOUNTS_URL": app.origin}
    setup = bare_box.start([REPOSITORY / "install.sh", "--app"], addresses)
    app.click(app.wait(), "点一下，完成设置")
    assert setup.wait(30) == 0
    until(lambda: app.wait().patches)
    app.messages.clear()
    yield client
    client.close()
    assert app.refusals == []


def listening_ports():
    """Every one in this network namespace."""
    lines = subprocess.run(["ss", "-Hltn"], capture_output=True, text=True, check=True).stdout.splitlines()
    return {int(line.split()[3].rpartition(":")[2]) for line in lines}


def test_approve_answer_and_reply(client, app):
    box = client.box
    options = [{"label": name, "description": name} for name in ("SQLite", "Postgres")]
    question = {"question": "Which DB?", "header": "DB", "options": options, "multiSelect": False}
    script = [bash("touch approved"), [tool("AskUserQuestion", questions=[question])], "Shall I push?"]
    terminal = client.interactive(*script, bash("touch pushed"), "Pushed.", "You are welcome.")
    leave_at(terminal, DIALOG)
    card = app.wait(1)
    assert listening_ports() == {app.server_address[1], client.model.server_address[1]}
    app.click(card, "批准运行")
    app.click(app.wait(2), "回答", q0="1")
    receipt = app.answers_to(app.say("yes, 推送吧", app.wait(3)))[0]
    assert receipt.startswith(("已交给 Claude", "已排队"))
    assert "touch pushed" in app.wait(4).text
    app.click(app.wait(4), "批准运行")
    answer = app.wait(5)
    assert "Pushed." in answer.text
    assert sorted(path.name for path in box.project.iterdir()) == ["approved", "pushed"]
    history = json.dumps(client.model.requests[-1]["messages"], ensure_ascii=False)
    assert all(words in history for words in (r"\"Which DB?\"=\"Postgres\"", "Shall I push?", "yes, 推送吧"))
    fork = answer.text.split()[-1]
    assert fork != app.wait(3).text.split()[-1]
    assert "Pushed." not in terminal.screen()

    app.say("thanks", answer)
    assert app.wait(6).text.split()[-1] == fork
    assert "Pushed." in json.dumps(client.model.requests[-1]["messages"])
    assert len(list(box.claude.glob("projects/*/*.jsonl"))) == 2


def test_answers_in_the_terminal_close_the_cards(client, app):
    terminal = client.interactive(bash("touch a"), bash("touch b"))
    for count, key, outcomes in ((1, "Enter", "已在终端处理"), (2, "Escape", ("已在终端处理", "已结束"))):
        until(lambda count=count: len(client.model.requests) == count)
        leave_at(terminal, DIALOG)
        card = app.wait(count)
        terminal.press(key)
        until(lambda card=card: card.patches)
        assert (card.title.startswith(outcomes), card.buttons) == (True, {})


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
        assert (len(client.model.requests), list(client.box.project.iterdir())) == (1, [])
        app.say("once more", card)
        assert "server_error" in app.wait(4).text


def test_settings_that_name_another_gateway_would_win_so_nothing_runs(client, app):
    client.headless("First?").wait(60)
    card, settings = app.wait(1), json.loads(client.box.settings.read_bytes())
    with Model() as other:
        client.box.settings.write_text(json.dumps({**settings, "env": {"ANTHROPIC_BASE_URL": other.origin}}))
        assert "ANTHROPIC_BASE_URL 已经变了" in app.answers_to(app.say("go on", card))[0]
        assert other.requests == []
        client.headless().wait(60)
        assert len(other.requests) == 1
        other.script = ["Second?", "Went on."]
        client.headless().wait(60)
        app.say("go on", app.wait(2))
        assert "Went on." in app.wait(3).text
