"""/mode, /model, and the buttons that change a mode."""

import json

import pytest

from browser import press
from fake_mod import Mod
from sandbox import HEADLESS, decision

pytestmark = pytest.mark.settings(NOTIFY_DELAY=0)
AUTO = "Approve, and switch to auto mode"


def switching_to(mode):
    return [{"type": "setMode", "mode": mode, "destination": "session"}]


def request(box, mod, tool="Bash", **fields):
    return box.ask(box.request(tool, command="make") | {"permission_mode": mod.mode, **fields}, mod.env)


def test_a_run_changes_at_once_and_what_it_declines_is_told(box, app):
    box.fire(box.turn() | {"permission_mode": "plan"}, HEADLESS)
    assert "is in plan mode" in app.ask("/mode").text
    assert "is now in accept edits" in app.ask("/mode acceptEdits").text
    assert "Claude Code declined" in app.ask("/mode auto").text
    assert "only these modes" in app.ask("/mode bypassPermissions").text
    assert "is in accept edits" in app.ask("/mode").text
    assert box.runs == []


def test_a_terminal_enters_plan_mode_at_once_and_others_with_an_approval(box, app):
    mod = Mod(box)
    assert "is now in plan mode" in app.ask("/mode 计划").text
    assert "next request" in app.answers_to(wish := app.say("/mode default"))[0]
    hook = request(box, mod)
    app.click(app.wait(), "Approve, and switch to manual mode")
    assert decision(hook)["updatedPermissions"] == switching_to("default")
    mod.mode = "default"
    mod.report(about="mode")
    assert "is now in manual mode" in app.answers_to(wish, 2)[1]

    hook = request(box, mod)
    assert len(app.wait(2).buttons) == 3
    box.settle()
    assert "The request below" in app.ask("/mode accept edits").text
    app.click(app.wait(3), "Approve, and accept all edits")
    assert decision(hook)["updatedPermissions"] == switching_to("acceptEdits")


@pytest.mark.parametrize(
    "fields", [{"agent_id": "a1"}, {"tool_name": "AskUserQuestion", "tool_input": {"questions": [{"question": "A?"}]}}]
)
def test_neither_a_subagents_request_nor_a_question_carries_a_change_of_mode(box, app, fields):
    mod = Mod(box)
    request(box, mod, **fields)
    app.wait()
    box.settle()
    assert "next request" in app.ask("/mode acceptEdits").text
    request(box, mod, **fields, prompt_id="later")
    assert "accept all edits" not in str(app.wait(2))


@pytest.mark.parametrize("name", ["--tools=Bash", "two words"])
def test_a_models_name_is_one_word_and_no_option(box, app, name):
    box.fire(box.turn(), HEADLESS)
    assert "write /model and a name" in app.ask(f"/model {name}").text


def test_an_older_cards_button_grants_no_other_mode(box, app):
    hook = request(box, Mod(box, mode="plan"))
    app.wait()
    box.settle()
    app.ask("/mode default")
    older = app.action(app.wait(2), "Approve, and switch to manual mode")
    box.settle()
    app.ask("/mode acceptEdits")
    assert app.click(app.wait(3), older)["type"] == "error"
    assert hook.poll() is None


def seen_in_auto_mode(box):
    box.fire(box.turn("Done.") | {"permission_mode": "auto", "session_id": "earlier"}, HEADLESS)


@pytest.mark.parametrize("tool", ["Bash", "ExitPlanMode"])
def test_auto_mode_is_offered_once_the_project_has_been_seen_in_it(box, app, tool):
    mod = Mod(box)
    request(box, mod, "Write")
    assert AUTO not in app.wait().buttons
    assert "no session of this project" in app.ask("/mode auto", app.wait()).text
    seen_in_auto_mode(box)
    hook = request(box, mod, tool)
    app.click(app.wait(2), AUTO)
    assert decision(hook)["updatedPermissions"] == switching_to("auto")


def test_auto_mode_in_one_project_is_no_reason_to_offer_it_in_another(box, app):
    seen_in_auto_mode(box)
    (blog := box.root / "blog").mkdir()
    box.ask(box.request(command="make") | {"cwd": str(blog)})
    assert list(app.wait().buttons) == ["Approve", "Deny", "Deny and interrupt"]


@pytest.mark.parametrize("where", ["user", "project", "option", "afterwards", "subagent"])
def test_auto_mode_is_not_given_where_the_terminal_would_not_give_it(box, app, where):
    seen_in_auto_mode(box)
    disabled = json.dumps({"permissions": {"disableAutoMode": "disable"}})
    (box.project / ".claude").mkdir()
    paths = {"user": box.settings, "project": box.project / ".claude/settings.local.json"}
    if where in paths:
        paths[where].write_text(disabled)
    script = f"export CLAUDE_PID=$$; {box.command('PermissionRequest')[2]}"
    hook = box.start(["sh", "-c", script, *["--settings", disabled] * (where == "option")])
    hook.stdin.write(json.dumps(box.request(command="make") | {"agent_id": "a" * (where == "subagent")}).encode())
    hook.stdin.close()
    assert (AUTO in app.wait().buttons) == (where == "afterwards")
    box.settings.write_text(disabled)
    forged = {**app.action(app.wait(), "Approve")["value"], "action": "auto"}
    if app.click(app.wait(), {"value": forged})["type"] == "error":
        app.click(app.wait(), "Approve")
    assert decision(hook) == {"behavior": "allow"}


def test_the_page_offers_auto_mode_too(box, feishu):
    seen_in_auto_mode(box)
    hook = box.ask(box.request(command="make"))
    assert "批准，并切换到自动模式" in feishu.wait().buttons
    press(feishu.wait(), "auto")
    assert decision(hook)["updatedPermissions"] == switching_to("auto")


def test_a_model_for_a_terminal(box, app):
    mod = Mod(box)
    mod.begin_turn()
    assert app.ask("/model sonnet").text.endswith("now uses the model sonnet")
    assert mod.orders[-1]["model"] == "sonnet"


def test_a_model_that_claude_code_saves_as_the_default_is_said_to_be_saved(box, app):
    class Saving(Mod):
        def _carry_out(self, order):
            if order["do"] == "setModel":
                box.settings.write_text(json.dumps({"model": order["model"]}))
            return super()._carry_out(order)

    Saving(box)
    assert app.ask("/model sonnet").text.endswith("saved it as your default")


def test_a_mode_that_the_session_does_not_report_is_not_confirmed(box, app):
    class Unmoved(Mod):
        def _carry_out(self, order):
            return {}

    box.tune(CONFIRM_SECONDS=0.3)
    Unmoved(box)
    assert "has not confirmed" in app.ask("/mode plan").text
