"""Turns that no person began, with the real Claude Code client."""

import time

import pytest

from real_client import Client, bash, leave_at
from stand_in import until
from transcripts import tool

pytestmark = pytest.mark.isolated
TEAMMATE = [tool("Agent", name="bob", description="Work", prompt="SUBTASK", subagent_type="general-purpose")]
REPORT = [tool("SendMessage", to="team-lead", message="all done", summary="done")]


@pytest.fixture
def client(request, bare_box, feishu):
    client = Client(bare_box, getattr(request, "param", "TEST_CLAUDE_BIN"))
    client.env["CLAUDE_CODE_EXPERIMENTAL_AGENT_TEAMS"] = "1"
    bare_box.install("--webhook", feishu.url)
    feishu.messages.clear()
    yield client
    client.close()
    assert feishu.refusals == []


def only_card(client, feishu):
    feishu.wait()
    time.sleep(3)
    until(lambda: not client.box.outbox)
    (card,) = feishu.messages
    return card


def test_a_teammate_works_for_long_and_the_lead_sums_up(client, feishu):
    client.allow("Bash")
    client.box.configure(STOP_NOTIFY_AFTER=3, NOTIFY_DELAY=0)
    client.model.subagent_script = [bash("sleep 7"), REPORT]
    client.interactive(TEAMMATE, bash("sleep 3"), "Started.", *["Summed up."] * 3)
    card = only_card(client, feishu)
    assert "Summed up." in card.text
    assert "队友" in card.text


def test_a_teammates_report_does_not_answer_a_held_question(client, feishu):
    client.allow("Bash")
    client.model.subagent_script = [bash("sleep 2"), REPORT]
    terminal = client.interactive(TEAMMATE, "Which name shall it have?", "Noted.")
    leave_at(terminal, "Noted.")
    assert "Which name shall it have?" in only_card(client, feishu).text


def test_a_schedule_is_silent_and_repeats_no_question(client, feishu):
    client.box.configure(STOP_NOTIFY_AFTER=10, NOTIFY_DELAY=0)
    schedule = [tool("CronCreate", cron="* * * * *", prompt=prompt) for prompt in ("tick", "tock")]
    client.interactive(schedule, "CI is red. Shall I revert?", "Still red. Shall I revert?", "Nothing new.")
    until(lambda: len(client.model.requests) >= 4, 200)
    assert "定时任务会再唤醒它" in only_card(client, feishu).text


@pytest.mark.parametrize("is_headless", [False, True])
def test_another_stop_hook_sends_claude_back_to_work(client, feishu, is_headless):
    block = (
        """echo . >> ~/stops; sleep 1; [ $(wc -l < ~/stops) -gt 3 ] || echo '{"decision":"block","reason":"More"}'"""
    )
    client.allow(hooks={"Stop": [{"hooks": [{"type": "command", "command": block}]}]})
    client.box.configure(STOP_NOTIFY_AFTER=0, NOTIFY_DELAY=0)
    (client.headless if is_headless else client.interactive)(*(f"Round {number}." for number in range(4)))
    assert "Round 3." in only_card(client, feishu).text


def test_resuming_another_session_withdraws_a_held_card(client, feishu):
    client.headless("Done.").wait(60)
    (other,) = client.box.claude.glob("projects/*/*.jsonl")
    terminal = client.interactive("Push?")
    terminal.wait_for("Push?")
    until(lambda: client.box.outbox)
    terminal.type(f"/resume {other.stem}")
    until(lambda: not client.box.outbox)
    assert feishu.messages == []


# Later clients ask the real API's classifier, for which there is no stand-in.
@pytest.mark.parametrize("client", ["TEST_OLD_CLAUDE_BIN"], indirect=True)
def test_a_card_says_what_auto_mode_refused(client, feishu):
    client.model.aside = "<block>yes</block><reason>It is risky</reason>"
    client.headless(bash("git push --force"), "May I push by force?", options=["--permission-mode", "auto"]).wait(60)
    assert "自动模式拒绝了：Bash git push --force" in feishu.wait().text


@pytest.mark.parametrize("is_on", [True, False])
def test_thinking_is_asked_for_only_with_the_setting_that_setup_offers(client, is_on):
    client.allow(showThinkingSummaries=is_on)
    client.interactive("Hello.").wait_for("Hello.")
    assert (client.model.requests[0]["thinking"].get("display") == "summarized") == is_on
