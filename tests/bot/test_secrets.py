"""Whatever the bot quotes is masked: names, errors, and the owner's own words. All secrets are made up."""

import pytest

from fake_feishu import tagged
from fake_mod import Mod
from sandbox import HEADLESS, Desk, decision

SECRET = "ghp_" + "Zq8x" * 9

pytestmark = pytest.mark.settings(NOTIFY_DELAY=0)


@pytest.fixture(autouse=True)
def nothing_leaks(box, app):
    yield
    shown = [node.get("content") for node in tagged(app.messages)]  # a button's value may hold what the owner wrote
    assert "Zq8x" not in str(shown)
    assert "Zq8x" not in str([message for message in app.messages if "card" not in message])
    assert "Zq8x" not in box.log


def test_status(box, app):
    Desk(box).status("busy", sessionId="stranger", cwd=f"/{SECRET}")
    box.ask(box.request(SECRET) | {"permission_mode": SECRET})
    app.wait()
    assert app.ask("/status").text.count("ghp_***") == 3


def test_the_owners_words_to_a_request(box, app):
    hook = box.ask(box.request(command="make"))
    app.wait()
    box.settle()
    app.say(f"Use {SECRET}")
    card = app.wait(2)
    assert "Use ghp_***" in card.text
    app.click(card, "Deny, with these words as the reason")
    assert "Use ghp_***" in card.text
    assert decision(hook)["message"] == f"Use {SECRET}"


def test_a_question_that_is_left_open(box, app):
    box.ask(box.request("AskUserQuestion", questions=[{"question": "Which?"}, {"question": SECRET}]))
    assert app.click(app.wait(), "Answer", text0="This")["content"] == "Not answered: ghp_***"


def test_a_new_session(box, app):
    (project := box.root / SECRET).mkdir()
    box.fire(box.turn("Done.") | {"cwd": str(project)}, HEADLESS)
    offer = app.ask(f"/new {SECRET[:-9]} goes HOLD")
    assert offer.text.count("ghp_***") == 3
    assert "Zq8x" not in str(offer)
    app.click(offer, *offer.buttons)
    app.answers_to(offer.reply_to, 2)
    assert "ghp_*** · ghp_*** goes" in app.ask("/status").text


def test_the_names_of_files(box, app):
    name = f"{SECRET}.env"
    (box.project / name).write_text("A=1")
    (box.project / "link.txt").symlink_to(name)
    box.fire(box.turn(f"Shall I send `{name}`, or link.txt?"), HEADLESS)
    assert app.wait().buttons == {}
    assert "ghp_***.txt" in app.ask(f"/file {SECRET}.txt").text
    warning = app.ask(f"/file {name}")
    assert "ghp_***.env" in warning.text
    assert app.click(warning, "Send it unmasked")["content"] == "ghp_***.env"
    app.wait(2)
    assert list(app.uploads.values()) == [("ghp_***.env", b"A=1")]


def test_what_claude_code_says_of_a_reply(box, app):
    Mod(box).drop = SECRET
    assert "ghp_***" in app.ask("go").text


def test_an_error(box, app):
    box.fire(box.turn(), {**HEADLESS, "CLAUDE_COMMAND": f"missing {SECRET}"})
    assert "missing ghp_***" in app.ask("go", app.wait()).text


def test_a_form_that_a_run_declines(box, app):
    box.fire(box.turn(), {**HEADLESS, "MCP_SERVER": SECRET})
    app.say("FORM", app.wait())
    assert "ghp_***" in app.wait(2).text
