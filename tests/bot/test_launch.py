"""A run of ours is never wider than its session, and a record holds no secret. These need no process."""

import time
from unittest.mock import Mock

import pytest

import callback_server as server
import claude_notify as cn
from claude_notify_bot import courier
from claude_notify_bot.claude import environment
from claude_notify_bot.claude.launch import Launch, environment_of, launch_options
from claude_notify_bot.session import Session
from events import hook_event

SECRET = "ghp_" + "Zq8x" * 9
LOST = cn.LOST_ARGUMENT


@pytest.fixture
def launch(home):
    """In acceptEdits, as far as we can see."""
    environment.digest_key.cache_clear()
    variables = {"PATH": "/usr/bin:/bin"}
    return Launch(str(home), "none.jsonl", variables, "sh", [], "acceptEdits", 0o22, time.time() - 9, 7, True)


def session_of(launch, **options):
    return Session("s", launch, Mock(now=time.time), **options)


@pytest.mark.parametrize(
    ("entry_point", "words", "options"),
    [
        ("cli", ["claude", "--tools", "Read", "--add-dir", "/"], ["--tools", "Read"]),
        ("cli", ["claude", "--bg-spare"], None),
        ("cli", ["claude", "--settings", LOST], None),
        ("cli", [LOST, "claude", "--tools", "Bash(git", "log)"], None),
        ("cli", [LOST, "claude", "--model", "opus"], ["--model", "opus"]),
        ("sdk-py", ["claude", "--permission-prompt-tool", "stdio"], None),
    ],
)
def test_limits_that_cannot_be_read_count_as_unknown(home, entry_point, words, options):
    event, arguments = hook_event({}, {"CLAUDE_CODE_ENTRYPOINT": entry_point}), cn.NEXT_ARGUMENT.join(words)
    kind = cn.kind_of_session(event.settings.environment, arguments)
    assert launch_options(event._replace(pid=7, arguments=arguments, session_kind=kind)) == options


def test_auto_mode_is_not_offered_where_the_settings_cannot_be_read(home):
    cn.write_state(server.auto_mode_mark(home), {})
    assert server.may_offer_auto(home, ["--settings", "{}"])
    assert not server.may_offer_auto(home, ["--settings", LOST])


@pytest.mark.parametrize("change", [{"command": f"claude {SECRET}"}, {"options": ["--agent", SECRET]}])
def test_a_record_holds_no_secret_of_the_command_line(launch, change):
    record = launch._replace(**change).record()
    assert record["options"] is None
    assert "Zq8x" not in str(record)


def test_only_variables_that_name_files_are_kept_in_clear(launch):
    traces = environment.traces_of({"PATH": "/opt/bin", "DATABASE": "private", "HTTPS_PROXY": "http://private"})
    assert traces["kept"] == {"PATH": "/opt/bin"}
    assert "private" not in str(traces)


@pytest.mark.parametrize(("traces", "why"), [({}, "damaged"), ({"machine": "other", "host": "far"}, "is on far")])
def test_no_login_shell_stands_in_for_a_damaged_record_or_another_computers(launch, traces, why):
    with pytest.raises(cn.Problem, match=why):
        environment_of(launch._replace(environment=None, traces=traces), "en")


@pytest.mark.parametrize(("forks", "mode"), [(False, "acceptEdits"), (True, "default")])
def test_a_fork_is_no_wider_than_the_default_mode(launch, forks, mode):
    world = courier.Courier(Mock(), Mock())
    world._new_run = Mock(return_value=Mock(await_start=dict))
    session = session_of(launch, parent=session_of(launch) if forks else None)
    if forks:
        session.note_birth("")
    world._start_run(session, Mock(lang="en"), launch)
    assert session.launch.mode == mode


def test_a_run_that_started_from_an_older_launch_is_closed(launch):
    session, run = session_of(launch), Mock()
    session.note_hook(launch._replace(mode="plan", as_of=time.time()), is_our_run=False)
    session.note_run(run, launch)
    run.close.assert_called_once()
    assert session.launch.mode == "plan"


def test_a_chosen_model_does_not_make_unknown_limits_known(launch):
    session = session_of(launch._replace(options=None))
    session.note_model("opus")
    assert session.launch.options is None


@pytest.mark.parametrize("is_live", [True, False])
def test_a_hook_does_not_change_whether_the_mod_sees_the_mode(launch, is_live):
    session = session_of(launch)
    session.note_bridge(Mock(), launch._replace(mode_is_live=is_live))
    session.note_hook(launch._replace(mode_is_live=not is_live), is_our_run=False)
    assert session.launch.mode_is_live is is_live


@pytest.mark.parametrize("is_open", [True, False])
def test_a_terminal_that_goes_on_without_its_mod_may_change_its_mode_unseen(launch, monkeypatch, is_open):
    world = courier.Courier(Mock(), Mock())
    session = world.sessions.add("s", launch._replace(is_attended=True))
    monkeypatch.setattr(courier, "open_clients", lambda: [{"pid": 7, "sessionId": "s"}] if is_open else [])
    world.watch_modes()
    assert session.launch.mode_is_live is not is_open
