"""Claude gets what the owner left in the chat: text in every shape, files, and what was sent while we were away."""

import json
import os
import re
import stat
import time
from pathlib import Path

import pytest

from claude_notify_bot.feishu.messages import read_message
from fake_app import READ_SCOPE
from sandbox import HEADLESS
from stand_in import until


def text(words, **more):
    return {"tag": "text", "text": words, **more}


FILE = {"file_key": "f", "file_name": "a.patch", "is_folder": False}


@pytest.mark.parametrize(
    ("kind", "content", "words", "keys"),
    [
        (
            "text",
            {"text": "docker pull [hub.example.com/a/b](http://hub.example.com/a/b)"},
            "docker pull hub.example.com/a/b",
            [],
        ),
        (
            "text",
            {"text": "[a@b.example](mailto:a@b.example) [docs](https://b.example)"},
            "a@b.example [docs](https://b.example)",
            [],
        ),
        ("post", {"content": [[{"tag": "a", "text": "a.example/b", "href": "http://a.example/b"}]]}, "a.example/b", []),
        (
            "post",
            {"content": [[text("delete prod ", style=["lineThrough"]), text("delete staging")]]},
            "~~delete prod~~ delete staging",
            [],
        ),
        ("post", {"zh_cn": {"title": "T", "content": [[text("好")]]}}, "T\n好", []),
        ("post", {"content": [text("flat")]}, "flat", []),
        ("post", {"content": [[text("a")]], "content_v2": [[{"tag": "md", "text": "**a**"}]]}, "**a**", []),
        (
            "post",
            {"content": [[{"tag": "code_block", "language": "GO", "text": "a := 1\n"}]]},
            "```go\na := 1\n```",
            [],
        ),
        ("post", {"content": [[text("apply this")]], "files": [FILE]}, "apply this", ["f"]),
        ("post", {"content": [[]], "files": [FILE]}, "", ["f"]),
        (
            "post",
            {"content": [[{"tag": "img", "image_key": "i"}, {"tag": "media", "file_key": "v", "image_key": "c"}]]},
            "",
            ["i", "v"],
        ),
        ("image", {"image_key": "i"}, "", ["i"]),
        ("file", FILE, "", ["f"]),
        ("audio", {"file_key": "k", "speech_to_text": "继续"}, "继续", []),
    ],
)
def test_each_shape_of_message(kind, content, words, keys):
    message = read_message({"message_type": kind, "content": json.dumps(content)})
    assert message.is_supported
    assert message.text == words
    assert [attachment.key for attachment in message.attachments] == keys


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("audio", {"file_key": "k"}),
        ("merge_forward", {"text": "a"}),
        ("post", {"content": [[text("apply this")]], "files": [{**FILE, "is_folder": True}]}),
        ("post", {"content": [[text("see"), {"tag": "unheard_of"}]]}),
        ("post", {"content": [[text("see"), {"tag": "img"}]]}),
    ],
)
def test_what_cannot_be_passed_on_whole(kind, content):
    assert not read_message({"message_type": kind, "content": json.dumps(content)}).is_supported


@pytest.fixture
def card(box, app):
    box.fire(box.turn(), HEADLESS)
    return app.wait()


def test_mentions_and_a_split_payload_further_down_a_chain(box, app, card):
    line = [{"tag": "at", "user_id": "@_user_1"}, text(" ask "), {"tag": "at", "user_id": "@_user_10"}]
    mentions = [{"key": "@_user_1", "name": "Bot", "mentioned_type": "bot"}, {"key": "@_user_10", "name": "Li"}]
    fields = {"message_type": "post", "mentions": mentions, "parent_id": "om_their_own"}
    run = box.reply_to(app, card, {"content": [line]}, splitting={"parts": 3, "fragments": 4}, **fields)
    assert run["prompt"] == "ask @Li"


WITH_FILES = {
    "content": [[text("apply this"), {"tag": "img", "image_key": "i"}]],
    "files": [{"file_key": "f", "file_name": "../../$(x).json"}],
}


@pytest.mark.smoke
def test_files_are_kept_privately_under_our_names_for_a_week(box, app, card):
    app.files = {"i": ("image", os.urandom(3_000_000)), "f": ("file", b'{"code": 1}')}
    prompt = box.reply_to(app, card, WITH_FILES, message_type="post")["prompt"]
    assert prompt.startswith("apply this\n\n")
    assert prompt.endswith(' (its name: "../../$(x).json")')
    paths = list(map(Path, re.findall(r"(?m)^Attached: (\S+)", prompt)))
    assert [path.read_bytes() for path in paths] == [content for _, content in app.files.values()]
    assert [re.sub("[0-9a-f-]{29}", "N", path.name) for path in paths] == ["N.jpg", "N.json"]
    assert {path.parent for path in paths} == {box.folder / "files"}
    assert stat.S_IMODE(paths[0].parent.stat().st_mode) == 0o700
    os.utime(paths[0], (0, time.time() - 7.1 * 86400))
    until(lambda: (box.folder / "state/marks/pruned-files").unlink(missing_ok=True) or not paths[0].exists())
    assert paths[1].exists()


def test_a_video_that_is_served_only_as_media(box, app, card):
    app.files = {"v": ("media", b"video")}
    prompt = box.reply_to(app, card, {"file_key": "v", "file_name": "a.mov"}, message_type="media")["prompt"]
    assert Path(re.search(r"/\S+\.mov", prompt)[0]).read_bytes() == b"video"


@pytest.mark.parametrize("cause", ["larger than 20 MB", "File not in msg", "run setup --app"])
def test_a_reply_runs_whole_or_not_at_all(box, app, card, cause):
    app.files = {"i": ("image", b"picture")}
    if "20 MB" in cause:
        app.files["f"] = ("file", bytes((20 << 20) + 1))
    if "setup" in cause:
        app.scopes.remove(READ_SCOPE)
    assert cause in app.ask(WITH_FILES, card, message_type="post").text
    assert box.runs == []
    assert list(box.folder.glob("files/*")) == []


def test_what_was_missed_is_fetched_and_only_the_recent_runs(box, app, card):
    box.reply_to(app, card, "heard")
    app.wait(2)
    box.settle()
    box.kill()
    (chat,) = box.folder.glob("state/chats/*")
    chat.write_text(json.dumps({"chat_id": "oc_1", "heard": time.time() - 3600}))
    old = app.write("old", card, ago=700)["message_id"]
    app.write("recalled", card)
    app.history[-1]["deleted"] = True
    app.write("a stranger's", card, user="ou_stranger")
    app.write("missed", card)
    box.fire(box.turn("Done."), HEADLESS)
    assert "late" in app.answers_to(old)[0]
    assert "Did: missed" in app.wait(3).text
    assert [run["prompt"] for run in box.runs] == ["heard", "missed"]


def test_without_the_scope_the_cure_is_named_once_and_all_else_works(box, app, card):
    app.scopes.remove(READ_SCOPE)
    for count in (2, 3):
        app.link().drop()
        until(lambda count=count: len(app.links) == count)
        assert "run setup --app" in app.wait(2).text
    box.reply_to(app, card)
    assert "Did: go" in app.wait(3).text
