"""A project may name another owner of the same app. Neither of the two sees or steers the other's sessions."""

import pytest

from fake_app import OWNER
from sandbox import HEADLESS, Desk
from transcripts import append

COLLEAGUE = "ou_colleague"
THEIRS = {"CLAUDE_NOTIFY_FEISHU_OWNER_ID": COLLEAGUE}

pytestmark = pytest.mark.settings(NOTIFY_DELAY=0)


def speak(box, name, answer, env):
    """A turn of the session `name`, in a project of that name."""
    (project := box.root / name).mkdir(exist_ok=True)
    box.transcript = append(box.transcript.with_name(f"{name}.jsonl"), {"type": "ai-title", "aiTitle": name})
    box.fire(box.turn(answer) | {"session_id": name, "cwd": str(project)}, env)


@pytest.mark.parametrize("command", ["/status", "/sessions", "/new do it"])
def test_each_is_shown_only_their_own_sessions(box, app, command):
    speak(box, "mine", "Done.", Desk(box).env)
    speak(box, "theirs", "Done.", {**Desk(box).env, **THEIRS})
    Desk(box).status("busy", sessionId="silent", cwd="/silent")
    ours, theirs = str(app.ask(command)), str(app.ask(command, user=COLLEAGUE))
    assert "mine" in ours
    assert "theirs" not in ours
    assert "theirs" in theirs
    assert "mine" not in theirs
    assert "silent" not in theirs


def test_a_session_that_has_changed_owners_takes_nothing_from_the_first(box, app):
    speak(box, "shop", "Shall I go on?", HEADLESS)
    card = app.wait()
    offer = app.ask("/new do it")
    speak(box, "shop", "Done.", {**HEADLESS, **THEIRS})
    assert "has no record of that session" in app.ask("go", card).text
    assert "No session could take this" in app.ask("go").text
    (label,) = offer.buttons
    for user in (OWNER, COLLEAGUE):  # nor may the second pass the first one's words on
        assert app.click(offer, label, user=user)["type"] == "warning"
    assert box.runs == []


def test_ones_picture_does_not_go_with_the_others_words(box, app):
    speak(box, "mine", "Shall I go on?", HEADLESS)
    speak(box, "theirs", "Done.", {**HEADLESS, **THEIRS})
    app.files["a"] = "image", b"a picture"
    app.say({"image_key": "a"}, user=COLLEAGUE, message_type="image")
    app.tell("go", app.wait())
    app.card_with("Did: go")
    assert [run["prompt"] for run in box.runs if run["session"] == "mine"] == ["go"]


def test_a_bots_message_is_not_the_owners(box, app):
    speak(box, "mine", "Shall I go on?", HEADLESS)
    sender = {"sender_id": {"open_id": OWNER}, "sender_type": "bot"}
    app.push("im.message.receive_v1", {"sender": sender, "message": app.write("a bot's", app.wait())})
    assert box.reply_to(app, app.wait())["prompt"] == "go"
