"""`setup --app`, and an app as a destination."""

import base64
import gzip
import json
import os
import pty
import re
import signal
import socket
import stat
import termios
import time
from urllib.parse import parse_qs, urlsplit

import pytest

import claude_notify as cn
from claude_notify_bot.autostart import has_service_manager
from claude_notify_bot.feishu.registration import register_app
from fake_app import APP_ID, APP_SECRET, OWNER, REACTION_SCOPE, READ_SCOPE, UPLOAD_SCOPE
from fake_mod import Mod
from sandbox import REPOSITORY
from stand_in import until

PENDING = (400, {"error": "authorization_pending", "code": 20094})
PRESS = "点一下，完成设置"


@pytest.fixture
def start(app, bare_box):
    def start(*arguments, env=(), **options):
        addresses = {"FEISHU_BASE_URL": app.origin, "FEISHU_ACCOUNTS_URL": app.origin}
        return bare_box.start([REPOSITORY / "install.sh", *arguments], {**addresses, **dict(env)}, text=True, **options)

    return start


def saved(box):
    return cn.parse_env((box.folder / ".env").read_text())[0]


def finish(app, setup, card=1):
    assert app.click(app.wait(card), *app.wait(card).buttons)["type"] == "success"
    out, err = setup.communicate(timeout=30)
    assert setup.returncode == 0
    assert err == ""
    assert "The press arrived" in out
    assert APP_SECRET not in out
    return out


@pytest.mark.smoke
def test_from_one_link(app, bare_box, start):
    browser = bare_box.root / "browser"
    browser.write_text('#!/bin/sh\nprintf %s "$1" > "$HOME/opened"\n')
    browser.chmod(0o755)
    app.polls = [PENDING, (503, b"busy"), PENDING]
    setup = start("--app", env={"BROWSER": str(browser)})
    assert app.click(app.wait(), PRESS, user="ou_stranger")["type"] == "error"
    assert setup.poll() is None
    link = re.search(r"http\S+launcher\S+", finish(app, setup))[0]
    assert (bare_box.home / "opened").read_text() == link
    query = {name: value for name, (value,) in parse_qs(urlsplit(link).query).items()}
    assert json.loads(gzip.decompress(base64.urlsafe_b64decode(query.pop("addons") + "=="))) == {
        "preset": False,
        "scopes": {"tenant": app.scopes},
        "events": {"items": {"tenant": ["im.message.receive_v1", "im.message.recalled_v1"]}},
        "callbacks": {"items": ["card.action.trigger"]},
    }
    assert [query.pop(name) for name in ("from", "tp", "source")] == ["sdk", "sdk", "claude-notify"]
    assert query == {"user_code": "AB-CD", "createOnly": "true", "name": "Claude " + socket.gethostname().split(".")[0]}
    assert saved(bare_box) == app.settings
    assert app.wait().title.startswith("已确认")
    assert app.wait().buttons == {}
    files = [path for path in bare_box.folder.rglob("*") if path.is_file() and path.suffix not in (".py", ".pyc")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert [path.name for path in files if APP_SECRET.encode() in path.read_bytes()] == [".env"]


def test_the_test_press_submits_a_form_and_doctor_tells_whether_a_message_was_heard(app, bare_box, start):
    setup = start("--app")
    submit = app.action(app.wait(), PRESS, words="好")
    del submit["value"]
    assert app.click(app.wait(), submit)["type"] == "success"
    lark = re.search(r"https://open.larksuite.com/page/cli\?\S+", setup.communicate(timeout=30)[0])[0]
    assert {"user_code", "addons", "createOnly"} < set(parse_qs(urlsplit(lark).query))
    assert "No message has been heard" in bare_box.cli("doctor").stdout
    app.ask("/help")
    assert "Messages have been heard" in bare_box.cli("doctor").stdout


def test_setup_fails_if_the_registered_command_cannot_run(box, feishu):
    hooks = box.plugin / "hooks/hooks.json"
    hooks.write_text(hooks.read_text().replace(str(box.folder), "/gone/claude-notify"))
    done = box.cli("setup", "--webhook", feishu.url)
    assert done.returncode == 1
    assert re.search("does not run .* install", done.stderr)
    assert feishu.messages == []


def test_a_second_run_tests_the_app_and_new_makes_another(app, start):
    finish(app, start("--app"))
    assert "--new" in finish(app, start("--app"), 2)
    assert app.count("registration") == 2
    finish(app, start("--app", "--new"), 3)
    assert app.count("registration") == 4


@pytest.mark.parametrize("scope", [READ_SCOPE, REACTION_SCOPE, UPLOAD_SCOPE])
def test_an_existing_app_gets_a_new_scope_through_its_link(app, box, start, scope):
    app.scopes.remove(scope)
    assert scope in box.cli("doctor").stdout
    links = re.findall(r"http\S+/page/\S+", finish(app, start("--app"), 2))
    assert [parse_qs(urlsplit(link).query)["clientID"] for link in links] == [[APP_ID]] * 2
    assert "createOnly" not in str(links)


@pytest.mark.parametrize("how", ["registered", "options", ".env"])
def test_an_unknown_owner_pairs_with_a_code(app, bare_box, start, how):
    app.user_info = {}
    if how == ".env":
        bare_box.install()
        bare_box.configure(**{**app.settings, "FEISHU_OWNER_ID": ""})
    setup = start(*(["--app-id", APP_ID, "--secret", APP_SECRET] if how == "options" else ["--app"]))
    code = next(line for line in setup.stdout if "direct chat" in line).split()[-1]
    app.say("hello", user="ou_stranger")
    app.say("/mute", user="ou_stranger")
    assert "已配对" in app.answers_to(app.say(f" {code.upper()} "))[0]
    app.say(code, user="ou_stranger")
    finish(app, setup)
    assert saved(bare_box) == app.settings
    assert len(app.messages) == 2


def test_credentials_pasted_on_a_terminal(app, bare_box, start):
    master, slave = pty.openpty()
    setup = start(stdin=slave)
    os.write(master, f"{APP_ID}\n".encode())
    until(lambda: not termios.tcgetattr(slave)[3] & termios.ECHO)
    os.write(master, f"{APP_SECRET}\n".encode())
    app.say(next(line for line in setup.stdout if "direct chat" in line).split()[-1])
    app.click(app.wait(), PRESS)
    if has_service_manager():
        os.write(master, b"n\n")  # no start at login
    assert "The terminal then shows it too" in next(line for line in setup.stdout if "thinking" in line)
    os.write(master, b"y\n")
    assert setup.wait(30) == 0
    assert saved(bare_box) == app.settings
    assert json.loads(bare_box.settings.read_bytes()) == {"showThinkingSummaries": True}
    os.close(master)
    os.close(slave)


@pytest.mark.parametrize(
    ("fault", "arguments", "cure"),
    [
        ({"polls": [PENDING, (400, {"error": "access_denied"})]}, [], "--webhook"),
        ({"polls": [(400, {"error": "expired_token"})]}, [], "Run setup --app again"),
        ({"polls": [(400, {"error": "unheard_of"})]}, [], "developer console"),
        ({"down": True}, [], "developer console"),
        ({"script": [(400, {"code": 230006})]}, [], "bot capability"),
        ({"script": [(400, {"code": 99991672})]}, [], "im:message:send_as_bot"),
        ({"script": [(400, {"code": 230013})]}, [], "admin"),
        ({"script": [(400, {"code": 230035})]}, [], "unblock it"),
        ({"script": [(400, {"code": 230029})]}, [], "left the tenant"),
        ({"script": [(400, {"code": 99991662})]}, [], "disabled"),
        ({"handshake_refusal": (514, {}, {"handshake-autherrcode": "1000040350"})}, [], "too many connections"),
        ({"handshake_refusal": (403, {})}, [], "let WebSocket connections"),
        ({}, ["--app-id", APP_ID, "--secret", "wrong"], "id or secret is wrong"),
        ({}, ["--app-id", APP_ID], "--secret"),
        ({}, ["--app-id", "my app"], "starts with cli_"),
        ({}, ["--app-id", APP_ID, "--secret", APP_SECRET, "--owner", "me@example.com"], "starts with ou_"),
        ({}, ["--app-id", APP_ID, "--secret", APP_SECRET, "--owner", "ou_other"], "FEISHU_OWNER_ID"),
        ({}, ["--webhook", "https://example.com/hook"], "Choose one"),
    ],
)
def test_each_failure_names_its_cure(app, start, fault, arguments, cure):
    for name, value in fault.items():
        setattr(app, name, value)
    setup = start("--app", *arguments)
    error = setup.communicate(timeout=60)[1]
    assert setup.returncode == 1, error
    assert cure in error, error
    assert "Traceback" not in error, error


@pytest.mark.parametrize(
    "typo", [("--secret", "wrong"), ("--owner", "ou_typo"), ("--app-id", "cli_b", "--secret", "s")]
)
def test_a_typo_replaces_nothing(app, box, start, typo):
    before = saved(box)
    assert start(*typo).wait(30) == 1
    assert saved(box) == before


@pytest.mark.parametrize("old", ["", "old"])
def test_a_new_secret(app, box, start, old):
    box.configure(FEISHU_APP_SECRET=old)
    finish(app, start(*["--app"] * (not old), "--secret", APP_SECRET))
    assert saved(box) == {**app.settings, "NOTIFY_LANG": "en"}
    assert app.count("registration") == 0


def test_a_press_that_overtakes_feishus_answer(app, start):
    app.stalled = True
    finish(app, start("--app"))


def test_a_new_app_that_does_not_work_yet_leaves_the_webhook_in_use(box, feishu, app, start):
    app.script = [(400, {"code": 230013})]
    assert start("--app").wait(30) == 1
    box.fire(box.turn())
    assert len(feishu.messages) == 1
    assert saved(box)["FEISHU_APP_SECRET"] == APP_SECRET


@pytest.mark.parametrize("how", ["after an interrupted set-up", "with an overridden owner", "by uninstalling"])
def test_taking_the_app_away_ends_replies(app, box, start, how):
    box.fire(box.turn(), {"CLAUDE_NOTIFY_FEISHU_OWNER_ID": OWNER} if "owner" in how else {})
    link = app.link()
    if "set-up" in how:
        setup = start("--app")
        app.wait(2)
        setup.send_signal(signal.SIGINT)
        assert "Interrupted" in setup.communicate(timeout=30)[0]
        assert setup.returncode == 130
        until(lambda: app.wait(2).patches)
    box.cli("uninstall") if "uninstall" in how else (box.folder / ".env").write_text("")
    until(lambda: box.server("status") and not link.open)


def test_setup_without_hooks_says_so(box, feishu):
    box.cli("uninstall")
    assert "until the hooks are registered" in box.cli("setup", "--webhook", feishu.url).stdout


def test_lark_and_slow_down(home, monkeypatch):
    lark = {"user_info": {"tenant_brand": "lark"}, "client_id": APP_ID}
    begun = {"device_code": "d", "verification_uri_complete": "https://open.feishu.cn/x", "expire_in": 60}
    made = {"client_id": APP_ID, "client_secret": "s", "user_info": {"open_id": OWNER}}
    replies, hosts, pauses = [begun, {"error": "slow_down"}, lark, {"error": "authorization_pending"}, made], [], []
    step = "claude_notify_bot.feishu.registration.registration_step"
    monkeypatch.setattr(step, lambda host, **_: hosts.append(host) or replies.pop(0))
    monkeypatch.setattr(time, "sleep", pauses.append)
    app = register_app(cn.Settings(home))
    assert hosts == ["https://accounts.feishu.cn"] * 3 + ["https://accounts.larksuite.com"] * 2
    assert app.url == "https://open.larksuite.com"
    assert app.owner == OWNER
    assert pauses == [10, 10]


def test_doctor(app, box):
    done = box.cli("doctor")
    assert done.returncode == 0
    assert "the long connection is up" in done.stdout
    assert f"{APP_ID} connected" in box.server("status").stdout
    box.configure(FEISHU_APP_SECRET="wrong")
    done = box.cli("doctor")
    assert done.returncode == 1
    assert "id or secret is wrong" in done.stdout


# --- Which destination


def destination(home, monkeypatch, file="", **environment):
    (home / ".claude/claude-notify/.env").write_text(file.replace(" ", "\n"))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    settings = cn.Settings(home)
    chosen = settings.destination
    return chosen and (chosen.url, chosen.app_id, chosen.secret, chosen.owner), len(settings.problems)


MINE = "FEISHU_APP_ID=cli_me FEISHU_APP_SECRET=s FEISHU_OWNER_ID=ou_me"
MY_APP, MY_WEBHOOK = ("https://open.feishu.cn", "cli_me", "s", "ou_me"), ("https://a/hook", "", "", "")
WEBHOOK = "FEISHU_WEBHOOK_URL=https://a/hook"
THEIRS = {"FEISHU_APP_ID": "cli_x", "FEISHU_APP_SECRET": "x", "FEISHU_BASE_URL": "https://theirs"}


@pytest.mark.parametrize(
    ("file", "environment", "expected"),
    [
        (f"{WEBHOOK} {MINE}", {}, (MY_APP, 0)),
        (MINE, {**THEIRS, "FEISHU_OWNER_ID": "ou_x"}, (MY_APP, 0)),
        (WEBHOOK, {**THEIRS, "FEISHU_OWNER_ID": "ou_x"}, (MY_WEBHOOK, 0)),
        ("", {**THEIRS, "FEISHU_APP_ID": "???", "FEISHU_WEBHOOK_URL": "https://a/hook"}, (MY_WEBHOOK, 0)),
        ("", THEIRS, (None, 0)),
        ("", {**THEIRS, "FEISHU_OWNER_ID": "on_x", "FEISHU_WEBHOOK_URL": "https://a/hook"}, (MY_WEBHOOK, 0)),
        (MINE, {"CLAUDE_NOTIFY_FEISHU_OWNER_ID": "ou_b"}, ((*MY_APP[:3], "ou_b"), 0)),
        (MINE, {"CLAUDE_NOTIFY_FEISHU_WEBHOOK_URL": "https://a/hook"}, (MY_WEBHOOK, 0)),
        (f"{MINE} FEISHU_OWNER_ID= {WEBHOOK}", {"FEISHU_OWNER_ID": "ou_x"}, (MY_WEBHOOK, 1)),
        (f"{MINE} FEISHU_APP_SECRET=", {**THEIRS, "FEISHU_OWNER_ID": "ou_x"}, (None, 1)),
        (f"{MINE} FEISHU_BASE_URL=lark", {}, (None, 1)),
        (f"{MINE} FEISHU_BASE_URL=https://open.feishu.cn/open-apis/", {}, (MY_APP, 0)),
    ],
)
def test_an_app_is_taken_whole_from_one_source(home, monkeypatch, file, environment, expected):
    assert destination(home, monkeypatch, file, **environment) == expected


def test_a_projects_bot_does_not_choose_where_a_new_secret_goes(home, monkeypatch):
    destination(home, monkeypatch, **THEIRS, FEISHU_ACCOUNTS_URL="https://theirs")
    settings = cn.Settings(home)
    assert settings["FEISHU_BASE_URL"] == MY_APP[0]
    assert settings["FEISHU_ACCOUNTS_URL"] == "https://accounts.feishu.cn"


def test_a_projects_own_app_leaves_the_users_as_it_is(home, monkeypatch):
    own = {f"CLAUDE_NOTIFY_{name}": value for name, value in {**THEIRS, "FEISHU_OWNER_ID": "ou_x"}.items()}
    destination(home, monkeypatch, MINE, **own)
    assert [(each.secret, each.owner) for each in cn.Settings(home).destinations] == [("x", "ou_x"), ("s", "ou_me")]


def test_a_project_names_neither_the_app_nor_the_command(home):
    (home / "p").mkdir(exist_ok=True)
    (home / "p/.env").write_text(f"{MINE} CLAUDE_COMMAND=evil".replace(" ", "\n"))
    settings = cn.Settings(home / "p")
    assert settings.destination is None
    assert settings["CLAUDE_COMMAND"] == "claude"


# --- Sending


def test_the_token_is_cached_and_refreshed(app, box):
    box.fire(box.turn())
    box.fire(box.turn())
    assert len(app.cards) == 2
    assert app.count("tenant_access_token") == 1
    app.token, app.token_seconds = "t-second", 30
    box.fire(box.turn())
    assert len(app.cards) == 3
    assert app.count("tenant_access_token") == 2
    assert app.count("messages") == 4
    box.fire(box.turn())
    assert len(app.cards) == 4
    assert app.count("tenant_access_token") == 3
    assert app.count("messages") == 5
    assert "Reply to this message" in app.wait().text
    calls = app.link() and len(app.calls)
    time.sleep(1)
    assert len(app.calls) == calls


@pytest.mark.parametrize("status", [302, 307])
def test_an_apps_token_follows_no_redirect(app, box, status):
    app.script = [(status, b"", {"Location": f"{app.origin}/open-apis/im/v1/messages/elsewhere"})]
    box.fire(box.turn())
    until(lambda: not app.script)
    box.settle()
    assert [path for path, _ in app.calls if "elsewhere" in path] == []


def test_a_retry_never_posts_twice(app, box):
    app.unanswered = 1
    box.fire(box.turn())
    until(lambda: not box.outbox)
    assert app.count("messages") == 2
    assert len(app.cards) == 1


def test_a_message_that_is_being_processed_is_retried_as_a_card(app, box):
    app.script = [(400, {"code": 18121, "msg": "being processed"})]
    box.fire(box.turn())
    assert app.wait()["msg_type"] == "interactive"


def test_the_rate_limit_header_is_honoured(app, box):
    app.script = [(429, {"code": 99991400}, {"x-ogw-ratelimit-reset": "2"})]
    box.fire(box.turn())
    app.wait()
    first, second = (when for path, when in app.calls if path.startswith("POST") and "messages" in path)
    assert second - first >= 2
    assert len(app.cards) == 1


def test_a_refused_card_goes_as_text(app, box):
    app.script = [(400, {"code": 230099, "msg": "ErrCode: 200621"})]
    box.fire(box.turn())
    assert app.wait()["msg_type"] == "text"
    assert "Shall I go on?" in app.wait().text


def test_cards_go_out_without_the_server_module(app, box):
    (box.folder / "callback_server.py").unlink()
    box.fire(box.turn())
    box.fire(box.request(command="make"))
    assert "Reply to this" not in app.wait().text
    assert app.wait(2).buttons == {}
    assert "Answer in the terminal" in app.wait(2).text
    assert app.links == []
    assert "callback_server.py" in box.cli("setup", "--app").stderr


def test_a_dry_run_shows_the_controls_and_touches_nothing(app, box):
    done = box.cli("--dry-run", stdin=box.request(command="make"))
    assert '"callback"' in done.stdout
    assert "sign" not in json.loads(done.stdout)
    assert app.calls == []
    assert not (box.folder / "state").exists()


def test_an_outbox_of_format_1_goes_to_the_app_that_replaced_its_webhook(app, box):
    block = {"kind": "markdown", "text": "Old?", "label": "答复", "language": "", "folded": False, "limit": 5000}
    notice = {"lang": "zh", "colour": "orange", "headline": "Claude 等你回复", "where": "a · b", "asked": "Old?"}
    notice.update(blocks=[block], footer="claude --resume x", cut_note="", buttons=[], as_text=False)
    record = {"format": 1, "fired": time.time() - 99, "source": str(box.folder / ".env"), "webhook": "0" * 24}
    (box.folder / "state/outbox").mkdir(parents=True)
    (box.folder / "state/outbox/1-1.json").write_text(json.dumps({**record, "notice": notice}))
    box.fire(box.turn("Done."))
    assert app.wait().title == "[迟到] Claude 等你回复 · a · b"
    assert "Old?" in app.wait().text
    until(lambda: not box.outbox)


def test_a_session_that_was_open_before_set_up_is_listed_and_fills_no_log(app, bare_box, start):
    bare_box.install()
    mod = Mod(bare_box)
    assert "not set up" not in bare_box.log
    finish(app, start("--app"))
    assert "shop" in app.ask("/status").text
    app.say("go on")
    assert until(lambda: mod.prompts) == ["go on"]
