"""Files to the phone, and the Continue button."""

import os
import time

import pytest

from claude_notify_bot.cards.answer import files_named
from claude_notify_bot.feishu.files import FILES, mark_of, was_sent_to
from fake_app import UPLOAD_SCOPE
from sandbox import HEADLESS
from stand_in import until
from transcripts import append, assistant, user

PICTURE = b"\x89PNG\r\n\x1a\n\0picture"


@pytest.fixture
def card(box, app):
    (box.project / "out").mkdir()
    (box.project / "out/图 1.png").write_bytes(PICTURE)
    (box.project / "report.md").write_text("All is well.")
    (box.project / "link.txt").symlink_to(box.folder / ".env")
    box.fire(box.turn("See `out/图 1.png`, report.md, link.txt and /etc/passwd. Shall I go on?"), HEADLESS)
    return app.wait()


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("结果在a.csv里，图是 b.png。", ["a.csv", "b.png"]),
        ("改了a.csv和b.png，用Python生成了三月.csv", ["a.csv", "b.png", "三月.csv"]),
        ("已保存到 需求v1.0版.md 。", ["需求v1.0版.md"]),
        ("a.csv.bak, b.png/x and a.csv_old", []),
        ("[the table](a.csv), `b.png:12`, **三月.csv**", ["a.csv", "b.png", "三月.csv"]),
        ("../outside.txt, missing.txt and `.`", []),
        (" ".join(f"{number}.txt" for number in range(7)), [f"{number}.txt" for number in range(2, 7)]),
    ],
)
def test_the_files_that_an_answer_names(tmp_path, text, names):
    (folder := tmp_path / "shop").mkdir()
    for name in [
        "a.csv",
        "b.png",
        "三月.csv",
        "需求v1.0版.md",
        "../outside.txt",
        *(f"{number}.txt" for number in range(7)),
    ]:
        (folder / name).touch()
    assert files_named(text, str(folder)) == names


def test_only_a_press_uploads_and_a_picture_goes_as_a_picture(box, app, card):
    assert list(card.buttons) == ["📎 out/图 1.png", "📎 report.md"]
    assert app.click(card, "📎 report.md", user="ou_stranger")["type"] == "error"
    assert app.uploads == {}
    app.click(card, "📎 out/图 1.png")
    assert app.wait(2)["msg_type"] == "image"
    app.say("/file report.md")
    assert app.wait(3)["msg_type"] == "file"
    assert list(app.uploads.values()) == [("", PICTURE), ("report.md", b"All is well.")]
    until(lambda: box.files_holding('"owner"') and not box.outbox)
    assert box.reply_to(app, app.wait(3))["prompt"] == "go"


@pytest.mark.parametrize("content", [b"no picture", PICTURE + bytes(10 << 20)], ids=["damaged", "large"])
def test_what_feishu_takes_for_no_picture_goes_as_a_file(box, app, card, content):
    (box.project / "a.png").write_bytes(content)
    app.say("/file a.png")
    assert app.wait(2)["msg_type"] == "file"


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("link.txt", "has no file"),
        ("../home/.claude/claude-notify/.env", "has no file"),
        ("out", "has no file"),
        ("pipe", "has no file"),
        ("empty", "is empty"),
        ("huge", "larger than 30 MB"),
    ],
)
def test_what_is_not_sent(box, app, card, name, why):
    os.mkfifo(box.project / "pipe")
    (box.project / "empty").touch()
    (box.project / "huge").touch()
    os.truncate(box.project / "huge", 1 << 40)
    assert why in app.ask(f"/file {name}").text
    app.click(card, {"value": {**app.action(card, "📎 report.md")["value"], "path": name, "is_sure": True}})
    assert why in app.message_to(card.id).text
    assert app.uploads == {}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (".env.local", b"A=1"),
        (".env.example", b"A=1"),
        ("out/master.key", b"\0"),
        ("log.txt", b"a line\n" * 200_000 + b"API_KEY=Zq8xZq8x"),
        ("windows.txt", "API_KEY=Zq8xZq8x".encode("utf-16")),
        ("windows.txt", "API_KEY=Zq8xZq8x".encode("utf-16-le")),
        ("windows.txt", "密码：Zq8xZq8x".encode("utf-16")),
        ("app.log", bytes(20_000) + b"start\nAPI_KEY=Zq8xZq8x\n"),
    ],
    ids=[
        "named .env",
        "a template",
        "named key",
        "late in a log",
        "UTF-16",
        "UTF-16 without a mark",
        "Chinese",
        "a rotated log",
    ],
)
def test_what_may_be_secret_needs_a_second_press(box, app, card, name, content):
    (box.project / name).write_bytes(content)
    warning = app.ask(f"/file {name}")
    assert "with nothing masked" in warning.text
    assert app.uploads == {}
    app.click(warning, "Send it unmasked")
    app.wait(2)
    assert [uploaded for _, uploaded in app.uploads.values()] == [content]


@pytest.mark.parametrize(("link", "target"), [("notes.txt", ".env-prod"), (".dev.vars", "prod"), ("a", "tokens.txt")])
def test_a_link_is_judged_by_its_own_name_and_by_its_targets(box, app, card, link, target):
    (box.project / target).write_text("A=1")
    (box.project / link).symlink_to(target)
    assert "with nothing masked" in app.ask(f"/file {link}").text
    assert app.uploads == {}


def test_only_the_very_file_that_the_owner_sent_is_read_unasked(home, monkeypatch):
    mark = mark_of("s")
    FILES.mkdir()
    for path in (FILES / f"{mark}sent", home / ".claude" / f"{mark}elsewhere", home / ".claude/private"):
        path.touch()
    os.link(home / ".claude/private", FILES / f"{mark}link")
    os.mkfifo(FILES / f"{mark}pipe")
    monkeypatch.chdir(FILES)
    assert was_sent_to("s", f"{FILES}/{mark}sent")
    others = [f"{mark}sent", f"{home}/.claude/{mark}elsewhere", f"{FILES}/{mark}link", f"{FILES}/{mark}pipe"]
    assert [path for path in others if was_sent_to("s", path)] == []


def test_without_the_scope_the_cure_is_named(box, app, card):
    app.scopes.remove(UPLOAD_SCOPE)
    assert f"lacks the scope {UPLOAD_SCOPE}; run setup --app" in app.ask("/file report.md").text


def test_a_failure_says_its_kind_and_continue_goes_on_once(box, app):
    box.configure(NOTIFY_LANG="zh")
    box.fire(box.event("StopFailure", error="rate_limit", last_assistant_message="API Error: 429"), HEADLESS)
    assert app.wait().text.startswith("请求太频繁，被限流了\nAPI Error: 429")
    assert [app.click(app.wait(), "继续")["type"] for _ in range(2)] == ["success", "warning"]
    assert "Did: 继续" in app.wait(2).text


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_usage_limit_gives_its_reset_and_the_turn_that_goes_on_is_reported(box, app, goes_on):
    resets = time.time() + 3600
    append(box.transcript, user("go"), assistant("Limit", isApiErrorMessage=True, quotaLimits={"resetsAt": resets}))
    if goes_on:
        append(box.transcript, {"type": "system", "content": "Usage limit reached · set to continue automatically at"})
    box.fire(box.event("StopFailure", error="rate_limit"), HEADLESS)
    assert time.strftime("It resets at %m-%d %H:%M.", time.localtime(resets)) in app.wait().text
    assert ("will then go on by itself" in app.wait().text) == goes_on
    append(box.transcript, user("Continue", isMeta=True, turnOrigin="auto_continuation"), assistant("All done."))
    box.fire(box.event("Stop", last_assistant_message="All done."), HEADLESS)
    assert "All done." in app.wait(2).text
