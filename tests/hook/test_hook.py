"""The installed hook, from an event on stdin to a message at the stand-in Feishu."""

import json
import re
import shutil
import stat
import time

import pytest

from fake_mod import Mod
from sandbox import HEADLESS, INTERACTIVE, REPOSITORY, SESSION, Desk
from stand_in import until
from transcripts import append, assistant, thinking, user

SECRET = "ghp_" + "Zq8x" * 9
REFUSED = (200, {"code": 11246, "msg": "ErrCode: 200621; ErrMsg: parse card json err"})


@pytest.fixture(params=["server", "worker"])
def any_box(request, box):
    """The worker runs the same functions where there is no server."""
    if request.param == "worker":
        box.tune(MUTE_CHECK_SECONDS=0.1)
        (box.folder / "callback_server.py").unlink()
    return box


def strand(box, feishu, event, env=()):
    """Leave an event's card in the outbox, with nobody retrying it."""
    feishu.down, attempts = True, len(feishu.attempts)
    box.fire(event, env, wait=False)
    until(lambda: len(feishu.attempts) > attempts and box.outbox)
    box.kill()
    feishu.down = False


@pytest.mark.smoke
def test_a_question_gets_a_signed_card_and_a_quick_report_none(box, feishu):
    feishu.secret = "s3 cret"
    box.configure(FEISHU_WEBHOOK_SECRET="'s3 cret'")
    assert box.fire(box.turn("Done.")) == ""
    assert box.fire(box.turn("Shall I push?")) == ""
    (card,) = feishu.messages
    assert "Shall I push?" in card.text
    assert f"claude --resume {SESSION}" in card.text
    assert box.outbox == []
    assert feishu.refusals == []
    assert list(box.project.iterdir()) == []


@pytest.mark.smoke
def test_the_module_works_when_copied_alone(bare_box, feishu):
    script = shutil.copy(REPOSITORY / "claude_notify.py", bare_box.root)
    (bare_box.root / ".env").write_text(f"FEISHU_WEBHOOK_URL={feishu.url}")
    for event in (bare_box.turn(), bare_box.request(command="make deploy")):
        done = bare_box.run(["python3", script], stdin=event)
        assert done.returncode == 0
        assert done.stdout == ""
        assert done.stderr == ""
        bare_box.settle()
    assert [card.buttons for card in feishu.messages] == [{}, {}]
    assert "make deploy" in feishu.messages[1].text


def test_text_format(box, feishu):
    box.configure(FEISHU_MESSAGE_FORMAT="Text")
    box.fire(box.turn('Ping <at user_id="all">all</at>?'))
    assert feishu.messages[0]["msg_type"] == "text"
    assert feishu.refusals == []


def test_the_same_event_twice_is_one_card_and_the_same_words_twice_are_two(box, feishu):
    event = box.turn()
    for hook in [box.ask(event) for _ in range(4)]:
        assert hook.wait() == 0
    box.settle()
    assert len(feishu.messages) == 1
    box.fire(box.turn())
    assert len(feishu.messages) == 2


def test_the_same_without_prompt_ids(box, feishu):
    event = box.event("Stop", last_assistant_message="Go on?")
    for cards in (1, 2):
        append(box.transcript, user("go"), assistant("Go on?"))
        box.fire(event)
        box.fire(event)
        assert len(feishu.messages) == cards


@pytest.mark.parametrize(
    ("stdin", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"hook_event_name": "PermissionRequest", ', "not valid JSON"),
        (b"\xff\xfe", "not valid JSON"),
        (b"[1]", "not a JSON object"),
        (b"{}", "an event without a name"),
        (b'{"hook_event_name": "Stop", "transcript_path": 5, "cwd": [], "background_tasks": 1}', "asks nothing"),
        (b'{"hook_event_name": "Stop", "transcript_path": "\\u0000"}', "asks nothing"),
        pytest.param(b" " * 16_000_001, "larger than", id="huge"),
    ],
)
def test_bad_input_exits_0_quietly_with_one_line_in_the_log(box, feishu, stdin, cause):
    assert box.fire(stdin) == ""
    (line,) = box.log.splitlines()
    assert cause in line
    assert feishu.attempts == []


def test_no_settings(bare_box):
    bare_box.install()
    assert bare_box.fire(bare_box.turn()) == bare_box.fire(bare_box.request(command="ls")) == ""
    assert bare_box.log.count("Feishu is not set up") == 2


def test_no_command_exits_2_and_a_dead_hook_shows_an_error(box):
    assert box.cli("--no-such-option").returncode == 1
    shutil.rmtree(box.folder)
    assert box.run(box.command(), stdin=box.turn()).returncode == 1
    for (group,) in json.loads((REPOSITORY / "settings.example.json").read_bytes())["hooks"].values():
        done = box.run(["sh", "-c", group["hooks"][0]["command"]], stdin=box.turn())
        assert done.returncode == 0
        assert done.stdout == ""


def test_the_event_is_whole_but_stdin_stays_open(box, feishu):
    hook = box.start(box.command())
    hook.stdin.write(json.dumps(box.turn()).encode())
    hook.stdin.flush()
    assert hook.wait(30) == 0
    assert "Shall I go on?" in feishu.wait().text


def test_an_event_that_comes_in_parts(box, feishu):
    hook, raw = box.start(box.command()), json.dumps({"first": {}, **box.turn()}).encode()
    hook.stdin.write(raw[: raw.index(b"}") + 1])
    hook.stdin.flush()
    time.sleep(0.3)
    hook.communicate(raw[raw.index(b"}") + 1 :])
    assert "Shall I go on?" in feishu.wait().text


def test_a_full_disk_loses_no_card(box, feishu):
    done = box.run(["sh", "-c", "ulimit -f 0; " + box.command()[2]], stdin=box.turn())
    assert done.returncode == 0
    assert done.stdout == ""
    assert done.stderr == ""
    box.settle()
    assert len(feishu.messages) == 1
    assert box.log == ""


def test_a_locale_that_is_not_utf8(box, feishu):
    box.transcript = box.transcript.with_name("会话.jsonl")
    latin = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": "latin-1"}
    assert box.cli(stdin=box.turn("继续吗？", before=[assistant("改好了。")]), env=latin).stdout == ""
    assert "改好了。\n\n继续吗？" in feishu.wait().text
    assert "继续吗" in box.cli("--dry-run", stdin=box.turn("继续吗？"), env=latin).stdout
    assert box.cli("doctor", env=latin).returncode == 0


def test_a_projects_own_modules_are_never_imported(box, feishu):
    for name in ("json", "claude_notify", "importlib", "sitecustomize"):
        (box.project / f"{name}.py").write_text("open('imported', 'w')")
    box.fire(box.turn(), {"PYTHONPATH": str(box.project)})
    assert len(feishu.messages) == 1
    assert not (box.project / "imported").exists()


def test_dry_run_has_no_network_and_no_state(box, feishu):
    before = sorted(box.home.rglob("*"))
    event = box.event("Stop", last_assistant_message="Push?")
    done = box.cli("--dry-run", stdin=event, env=INTERACTIVE)
    assert "Push?" in feishu.judge(done.stdout.encode()).text
    assert "needs input" in done.stderr
    done = box.cli("--dry-run", stdin={**event, "last_assistant_message": "Done."})
    assert done.stdout == ""
    assert done.returncode == 0
    assert "asks nothing" in done.stderr
    assert len(feishu.judge(box.cli("--dry-run", stdin=box.request(command="ls")).stdout.encode()).buttons) == 3
    assert sorted(box.home.rglob("*")) == before
    assert feishu.attempts == []
    assert box.processes() == []


def test_a_mute_drops_reports_and_holds_what_still_waits(any_box, feishu):
    box = any_box
    assert "Muted for 30m" in box.cli("mute", "30m").stdout
    box.fire(box.turn("Done.", seconds=100))
    box.fire(box.turn("Ended run?"), HEADLESS)
    box.fire(box.turn("Still open?"), wait=False)
    until(lambda: box.outbox)
    assert "give a time with its unit" in box.cli("mute", "2").stderr
    assert feishu.attempts == []
    box.cli("unmute")
    assert "Still open?" in feishu.wait().text
    box.settle()
    assert len(feishu.messages) == 1


def test_a_question_outlasts_a_mute_of_more_than_a_day(box, feishu):
    box.tune(DAY=1, MUTE_CHECK_SECONDS=0.1)
    box.cli("mute", "3s")
    box.fire(box.turn("Still open?"))
    assert "Still open?" in feishu.wait().text


# --- Delivery


@pytest.mark.parametrize(
    "failure",
    [
        (200, {"code": 11232, "msg": "frequency limited"}),
        (200, {"code": 11246, "msg": "Service Internal Error"}),
        (200, b"<html>Log in to the hotel's network</html>"),
        (429, b""),
        (502, b"Bad Gateway"),
    ],
)
def test_a_passing_failure_is_retried_unchanged(box, feishu, failure):
    feishu.script = [failure]
    box.fire(box.turn())
    feishu.wait()
    until(lambda: not box.outbox)
    assert feishu.attempts[0] == feishu.attempts[1]


@pytest.mark.parametrize("status", [301, 403, 404])
def test_a_url_that_is_no_webhook_is_told(box, feishu, status):
    feishu.script = [(status, b"", {"Location": feishu.url})] * 9
    box.fire(box.turn())
    assert len(feishu.script) == 8  # no redirect is followed
    assert f"HTTP {status}" in json.loads(box.fire(box.turn("Done.")))["systemMessage"]


def test_a_burst_beyond_the_rate_limit_arrives_whole(box, feishu):
    for hook in [box.ask(box.turn(f"Question {n}?") | {"session_id": str(n)}) for n in range(12)]:
        hook.wait()
    feishu.wait(12)
    assert sorted(int(card.text.split("Question ")[1].split("?")[0]) for card in feishu.messages) == list(range(12))


@pytest.mark.parametrize(("refusals", "says"), [(1, "Shall I go on?"), (2, f"会话 {SESSION} 需要你")])
def test_a_refused_card_is_resent_as_text_and_then_bare(box, feishu, refusals, says):
    feishu.script = [REFUSED] * refusals
    box.fire(box.turn())
    (message,) = feishu.messages
    assert says in message["content"]["text"]


def test_a_tenant_that_refuses_addresses_still_gets_a_card(box, feishu):
    feishu.audits_addresses = True
    box.fire(box.turn("Mail dev@example.com or call 13800138000?"))
    assert "dev[at]example.com or call 138****8000" in feishu.messages[0].text
    assert feishu.messages[0]["msg_type"] == "interactive"


def test_the_outbox_is_private_and_goes_out_late_with_the_next_event(any_box, feishu):
    box = any_box
    box.tune(LATE_SECONDS=0)
    strand(box, feishu, box.turn(f"Use {SECRET}?", before=[assistant(thinking(SECRET))]))
    (parcel,) = box.outbox
    assert [stat.S_IMODE(path.stat().st_mode) for path in (parcel, parcel.parent, box.folder)] == [0o600, 0o700, 0o700]
    assert box.files_holding("Zq8xZq8x") == [box.transcript.name]
    assert box.files_holding(feishu.url.rpartition("/")[2]) == [".env"]
    box.fire(box.turn("Done."))
    (card,) = feishu.messages
    assert card.title.startswith("[迟到] Claude 等你回复")
    assert "Use ghp_***?" in card.text
    assert box.outbox == []


def test_outbox_format_1_stays_readable_and_a_day_old_card_is_dropped(box, feishu):
    block = {"kind": "markdown", "text": "Push?", "label": "Answer", "language": "", "folded": False, "limit": 5000}
    notice = {"lang": "en", "colour": "orange", "headline": "Claude asks", "asked": "Push?", "blocks": [block]}
    notice |= {"footer": "", "cut_note": "", "buttons": [], "as_text": False}
    for name, age in (("old", 86_500), ("recent", 86_000)):
        record = {"format": 1, "fired": time.time() - age, "source": str(box.folder / ".env"), "webhook": ""}
        append(box.folder / f"state/outbox/{name}.json", {**record, "notice": {**notice, "where": name}})
    append(box.folder / "state/outbox/half-written.json", '{"format": 1, "fi')
    box.fire(box.turn("Done."))
    assert [card.title for card in feishu.messages] == ["[Late] Claude asks · recent"]
    assert re.search(r"dropped after 1d[ 0-9h]* in the outbox: old", box.log)


def test_a_late_card_goes_only_to_its_own_destination(box, feishu):
    own = {"CLAUDE_NOTIFY_FEISHU_WEBHOOK_URL": feishu.url.replace("/hook/", "/hook/project/")}
    strand(box, feishu, box.turn(), own)
    box.fire(box.turn("Done."))
    assert feishu.messages == []
    box.fire(box.turn("Done."), own)
    assert len(feishu.messages) == 1


@pytest.mark.parametrize(("fault", "advice"), [("token", "webhook URL is wrong"), ("secret", "FEISHU_WEBHOOK_SECRET")])
def test_a_broken_destination_is_told_once_and_loses_nothing(any_box, feishu, fault, advice):
    box = any_box
    box.configure(NOTIFY_DELAY=0, FEISHU_WEBHOOK_URL=feishu.url + "x" * (fault == "token"))
    feishu.secret = "right" * (fault == "secret")
    assert box.fire(box.turn("One?"), INTERACTIVE) == ""
    assert box.fire(box.turn("Done."), HEADLESS) == ""  # where it would not be shown
    assert advice in json.loads(box.fire(box.turn("Two?"), INTERACTIVE))["systemMessage"]
    assert box.fire(box.turn("Done."), INTERACTIVE) == ""
    box.configure(FEISHU_WEBHOOK_URL=feishu.url, FEISHU_WEBHOOK_SECRET="right")
    box.fire(box.turn("Done."))
    feishu.wait(2)
    assert [card["card"]["header"]["subtitle"]["content"] for card in feishu.messages] == ["One?", "Two?"]


def test_a_mended_setting_is_noticed_without_a_further_event(box, feishu):
    box.configure(FEISHU_WEBHOOK_URL=feishu.url + "x")
    box.fire(box.turn())
    box.configure(FEISHU_WEBHOOK_URL=feishu.url)
    assert "Shall I go on?" in feishu.wait().text


# --- At the desk


@pytest.fixture
def held(any_box, feishu, desk):
    any_box.fire(any_box.turn(), desk.env, wait=False)
    any_box.card_on_disk("Shall I go on?")
    time.sleep(0.3)
    assert feishu.attempts == []


def is_dropped(box, feishu):
    until(lambda: not box.outbox)
    box.settle()
    time.sleep(0.2)
    return feishu.attempts == []


@pytest.mark.smoke
def test_a_held_card_goes_once_the_terminal_is_idle(box, feishu, desk, held):
    append(box.transcript, user("<task-notification>", origin={"kind": "task-notification"}))
    append(box.transcript, user("Another Claude session sent a message"))
    append(box.transcript, user("typed before", promptSource="queued", sentAtMs=(time.time() - 30) * 1000))
    box.fire(box.turn("Done.", seconds=100), desk.env, wait=False)  # a newer card never replaces a question
    until(lambda: len(box.outbox) == 2)
    desk.last_key(61)
    feishu.wait(2)
    assert sorted("Shall I go on?" in card.text for card in feishu.messages) == [False, True]


@pytest.mark.parametrize("how", ["transcript", "prompt_input_exit", "clear", "resume", "logout"])
def test_a_held_card_is_dropped_by_an_answer_or_an_exit(box, feishu, desk, held, how):
    if how == "transcript":
        append(box.transcript, user("yes"))
    else:
        assert box.fire(box.event("SessionEnd", reason=how), desk.env) == ""
    assert is_dropped(box, feishu)


def test_a_newer_card_replaces_a_held_report(any_box, feishu, desk):
    box = any_box
    box.fire(box.turn("First report.", seconds=100), desk.env, wait=False)
    first = box.card_on_disk("First report.")
    box.fire(box.turn("Second report.", seconds=100), desk.env, wait=False)
    until(lambda: not first.exists())
    desk.last_key(61)
    assert "Second report." in feishu.wait().text
    box.settle()
    assert len(feishu.messages) == 1


def test_finished_waits_until_the_session_has_really_stopped(box, feishu, desk):
    desk.last_key(999)
    desk.status("busy")
    event = box.turn("Round 0.", seconds=100)
    for round_ in range(4):  # another Stop hook sends Claude back to work
        append(box.transcript, assistant(f"Round {round_}."))
        box.fire({**event, "last_assistant_message": f"Round {round_}.", "stop_hook_active": round_ > 0}, desk.env)
    desk.status("idle")
    assert "Round 3." in feishu.wait().text
    until(lambda: not box.outbox)
    assert len(feishu.messages) == 1


def test_a_dropped_connection_is_no_exit(box, feishu, desk):
    box.fire(box.turn(seconds=100), desk.env)
    box.fire(box.event("SessionEnd", reason="other"), desk.env)
    desk.hang_up()
    assert "Shall I go on?" in feishu.wait().text


@pytest.mark.parametrize(("env", "seconds"), [(INTERACTIVE, 61), (HEADLESS, 1), ({}, 1)])
def test_what_is_not_held(box, feishu, env, seconds):
    box.fire(box.turn(seconds=seconds), env)
    assert len(feishu.messages) == 1


def test_without_a_terminal_the_last_prompt_counts(box, feishu):
    box.fire(box.turn(seconds=1), INTERACTIVE)
    assert box.outbox
    append(box.transcript, user("yes"))
    assert is_dropped(box, feishu)


def test_a_held_notification_is_dropped_when_its_dialog_closes(box, feishu, desk):
    desk.status("waiting")
    box.fire(box.event("Notification", notification_type="elicitation_dialog", message="Fill"), desk.env)
    assert box.outbox
    desk.status("busy")
    assert is_dropped(box, feishu)


@pytest.mark.parametrize("kind", ["question", "request"])
def test_typing_in_another_terminal_holds_a_card_and_that_terminal_is_told(box, feishu, kind):
    desk, in_use = Desk(box), Mod(box, "in-use")
    desk.last_key(999)
    in_use.last_key(0)
    box.ask(box.turn() if kind == "question" else box.request(command="make"), desk.env)

    def lines():
        return [order["text"] for order in in_use.orders if order["do"] == "status"]

    assert until(lines)[0].startswith("另一个会话在等你：shop · ")
    assert feishu.messages == []
    in_use.last_key(999)
    feishu.wait()
    until(lambda: lines()[-1] == "")
