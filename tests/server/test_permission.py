"""The waiting hook and the server's lifetime."""

import re
import signal
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import callback_server as server
from browser import Browser, press
from events import RULE, hook_event
from sandbox import HEADLESS, INTERACTIVE, Sandbox, decision, keeps_waiting
from stand_in import free_port, until
from transcripts import append, assistant, result, started, timestamp, tool, user

MODE = [
    {"type": "addDirectories", "directories": ["/shop"], "destination": "session"},
    {"type": "setMode", "mode": "acceptEdits", "destination": "session"},
]
SUBAGENT = {"agent_id": "a1", "agent_type": "reviewer"}


# --- Decisions


@pytest.mark.parametrize(
    ("action", "fields", "expected"),
    [
        ("allow", {"reason": "unsent"}, {"behavior": "allow"}),
        ("always", {}, {"behavior": "allow", "updatedPermissions": [RULE]}),
        ("deny", {"reason": "用 pnpm\r\nplease"}, {"behavior": "deny", "message": "用 pnpm\nplease"}),
        ("deny", {}, {"behavior": "deny", "message": "The user declined this from Feishu."}),
        (
            "interrupt",
            {"reason": "unsent"},
            {"behavior": "deny", "message": "The user stopped this from Feishu.", "interrupt": True},
        ),
    ],
)
def test_the_four_buttons(box, feishu, action, fields, expected):
    hook = box.ask(box.request(suggestions=[RULE], command="npm install x"))
    card = feishu.wait()
    assert list(card.buttons) == ["批准运行", "始终允许", "拒绝运行", "拒绝并中断"]
    assert "以后不再询问 Bash(npm install *)，其中 * 匹配任意内容（本项目" in card.text
    assert "只能在这台电脑" in card.text
    assert re.fullmatch(rf"http://127\.0\.0\.1:\d+/{action}\?id=[0-9a-f]{{32}}", card.link(action))
    assert "Claude Code 已收到" in press(card, action, **fields).text
    assert decision(hook) == expected
    token = card.link(action)[-32:].encode()
    assert not any(token in path.read_bytes() for path in box.home.rglob("*") if path.is_file())


@pytest.mark.smoke
def test_a_mode_change_is_labelled_as_one(box, feishu):
    hook = box.ask(box.request(suggestions=MODE, command="touch x"))
    card = feishu.wait()
    page = Browser().open(card.link("always"))
    for text in (card.text, page.text):
        assert "始终允许" not in text
        assert all(
            part in text
            for part in ("批准，并自动接受所有编辑", "允许访问目录 /shop", "「自动接受编辑」", "仅本次会话")
        )
    page.submit()
    assert decision(hook)["updatedPermissions"] == MODE


def test_without_a_suggestion_there_is_no_always(box, feishu):
    hook = box.ask(box.request(command="ls $(date)"))
    card = feishu.wait()
    assert list(card.buttons) == ["批准运行", "拒绝运行", "拒绝并中断"]
    assert Browser().open(card.link("allow").replace("/allow", "/always"), {}).status == 404
    assert hook.poll() is None


def test_an_edit_has_labels_of_its_own(box, feishu):
    box.ask(box.request("Edit", file_path="/a", old_string="a", new_string="b"))
    assert list(feishu.wait().buttons) == ["批准", "拒绝", "拒绝并中断"]


def test_questions(box, feishu):
    options = [{"label": "A"}, {"label": "B, b"}, {"label": "C"}]
    questions = [{"question": f"Q{n}?", "options": options, "multiSelect": n == 1} for n in range(4)]
    hook = box.ask(box.request("AskUserQuestion", questions=questions))
    page = Browser().open(feishu.wait().link("allow"))
    assert [field["type"] for field in page.find("input")][4:11] == ["radio"] * 4 + ["checkbox"] * 3
    page = page.submit(q0="9")
    assert page.status == 400
    assert "至少回答一个" in page.text
    page = page.submit(q0="1", q1=["0", "2"], text1="D", q2="0", text2="version 16")
    assert "还没有回答：Q3?" in page.text
    assert "version 16" in page.text
    assert hook.poll() is None
    assert "A, version 16" in page.submit(q1=["0", "2"], text1="D", text2="version 16", anyway="1").text
    answers = {"Q0?": "B, b", "Q1?": "A, C, D", "Q2?": "A, version 16"}
    assert decision(hook) == {"behavior": "allow", "updatedInput": {"questions": questions, "answers": answers}}


@pytest.mark.parametrize(("action", "mode"), [("allow", "default"), ("always", "acceptEdits")])
def test_a_plan_offers_two_modes_and_names_them(box, feishu, action, mode):
    hook = box.ask(box.request("ExitPlanMode", plan="# Plan"))
    card = feishu.wait()
    assert list(card.buttons) == ["批准计划", "批准，并自动接受所有编辑", "退回修改", "拒绝并中断"]
    assert server.mode_name(mode, "zh") in card.text
    press(card, action)
    change = {"type": "setMode", "mode": mode, "destination": "session"}
    assert decision(hook) == {"behavior": "allow", "updatedInput": {"plan": "# Plan"}, "updatedPermissions": [change]}


def test_a_request_that_is_fired_twice_has_one_card_that_answers_both_hooks(box, feishu):
    event = box.request(command="make")
    hooks = [box.ask(event), box.ask(event)]
    card = feishu.wait()
    hooks.append(box.ask(event))
    assert keeps_waiting(hooks[2])
    press(card, "allow")
    assert list(map(decision, hooks)) == [{"behavior": "allow"}] * 3
    assert len(feishu.messages) == 1
    box.ask(event)  # once it has been answered, the same call is a new request
    assert feishu.wait(2).link("allow") != card.link("allow")


@pytest.mark.parametrize("end", ["unmute", "time"])
def test_a_request_during_a_mute_gets_its_card_when_that_ends(box, feishu, end):
    box.cli("mute", "2s" if end == "time" else "2h")
    hook = box.ask(box.request(command="make"))
    box.requests_wait()
    if end == "unmute":
        assert keeps_waiting(hook)
        assert feishu.attempts == []
        box.cli("unmute")
    press(feishu.wait(), "allow")
    assert decision(hook) == {"behavior": "allow"}


def test_a_refused_card_keeps_its_links_as_text(box, feishu):
    feishu.script = [(200, {"code": 11246, "msg": "ErrCode: 200621"})]
    hook = box.ask(box.request(command="ls"))
    Browser().open(re.search(r"批准运行: (\S+)", feishu.wait().text)[1]).submit()
    assert decision(hook) == {"behavior": "allow"}


# --- The terminal wins

SIGNS = {
    "started": lambda: started("ours", "Bash", command="make"),
    "declined": lambda: {"type": "declined-call", "call": {"id": "ours", "name": "Bash", "at": timestamp()}},
    "result": lambda: result("ours"),
}


@pytest.mark.parametrize("sign", [*SIGNS, "status"])
def test_an_answer_in_the_terminal_withdraws_the_request(box, feishu, desk, sign):
    desk.last_key(100)
    desk.status("waiting")
    hook = box.ask(box.request(command="make"), desk.env)
    page = Browser().open(feishu.wait().link("interrupt"))
    append(box.transcript, assistant(tool("Bash", "ours", command="make")))
    assert keeps_waiting(hook)
    desk.status("busy") if sign == "status" else append(box.transcript, SIGNS[sign]())
    late = page.submit()  # at once: the hook has not looked yet
    assert decision(hook) is None
    assert late.status == 410
    assert "已在终端里处理" in late.text
    assert "✓" not in late.text


def test_other_runs_are_no_sign(box, feishu):
    def call(name, command="make", ago=1):
        return assistant(tool("Bash", name, command=command), ago=ago)

    append(box.transcript, user("go"), call("done"), result("done"), call("running"))
    append(box.transcript, started("running", "Bash", command="make"), call("lagging"))
    written_late = result("lagging")
    hook = box.ask(box.request(command="make"))
    feishu.wait()
    append(box.transcript, written_late, call("ours"), call("other", "ls"), result("other"), result("running"))
    assert keeps_waiting(hook)
    append(box.transcript, result("ours"))
    assert decision(hook) is None


@pytest.mark.parametrize("written", ["sub/../a.txt", "rewritten by another hook"])
def test_a_call_is_recognised_though_its_input_differs(box, feishu, written):
    hook = box.ask(box.request("Read", file_path=str(box.project / "a.txt")))
    feishu.wait()
    append(box.transcript, assistant(tool("Read", "ours", file_path=written)), result("ours"))
    assert decision(hook) is None


def test_a_parallel_call_on_the_same_file_is_no_sign(box, feishu):
    hook = box.ask(box.request("Read", file_path="/a", offset=5))
    feishu.wait()
    calls = [tool("Read", "other", file_path="/a"), tool("Read", "ours", file_path="/a", offset=5)]
    append(box.transcript, *map(assistant, calls), result("other"))
    assert keeps_waiting(hook)


def test_where_a_yes_could_have_gone_unseen_nothing_is_interrupted(box, feishu, desk):
    desk.last_key(100)
    desk.status("waiting")
    hook = box.ask(box.request("WebSearch", query="first"), desk.env)
    card = feishu.wait()
    box.ask(box.request("WebSearch", query="second"), desk.env)
    feishu.wait(2)
    desk.last_key(0)
    page = press(card, "interrupt")
    assert "以终端为准" in page.text
    assert "✓" not in page.text
    assert decision(hook) == {"behavior": "deny", "message": "The user stopped this from Feishu."}


@pytest.mark.parametrize(
    ("name", "has_second", "has_key"), [("Bash", 1, 1), ("Write", 1, 1), ("Read", 0, 1), ("Read", 1, 0)]
)
def test_where_no_yes_could_have_gone_unseen_the_turn_is_interrupted(box, feishu, desk, name, has_second, has_key):
    desk.last_key(100)
    desk.status("waiting")
    hook = box.ask(box.request(name), desk.env)
    card = feishu.wait()
    if has_second:
        box.ask(box.request("WebSearch", query="second"), desk.env)
        feishu.wait(2)
    if has_key:
        desk.last_key(0)
    press(card, "interrupt")
    assert decision(hook)["interrupt"] is True


def test_an_answer_at_the_desk_means_no_card(box, feishu, desk):
    hook = box.ask(box.request(command="make"), desk.env)
    box.requests_wait()
    assert keeps_waiting(hook)
    append(box.transcript, SIGNS["started"]())
    assert decision(hook) is None
    until(lambda: not box.outbox)
    assert feishu.attempts == []


def test_a_session_file_that_names_another_session_is_no_sign(box, feishu, desk):
    desk.last_key(100)
    desk.status("waiting", sessionId="in a container")
    hook = box.ask(box.request(command="make"), desk.env)
    feishu.wait()
    desk.status("busy", sessionId="in a container")
    time.sleep(0.5)
    assert keeps_waiting(hook)


def test_a_held_hook_that_is_killed_leaves_a_card_without_buttons(box, feishu, desk):
    desk.status("waiting")
    hook = box.ask(box.request(command="make"), desk.env)
    box.requests_wait()
    hook.kill()
    until(lambda: not box.status()["waiting"])
    desk.last_key(100)
    assert "make" in feishu.wait().text
    assert feishu.wait().buttons == {}


def test_a_held_request_gets_one_card_when_the_user_leaves(box, feishu, desk):
    hook = box.ask(box.request(command="make"), desk.env)
    box.requests_wait()
    notification = box.event("Notification", notification_type="permission_prompt", message="Claude needs you")
    box.fire(notification, desk.env)
    assert feishu.attempts == []
    desk.last_key(61)
    press(feishu.wait(), "allow")
    assert decision(hook) == {"behavior": "allow"}
    assert len(feishu.messages) == 1
    box.fire(notification, desk.env)  # a later dialog, of a kind that fires no PermissionRequest
    assert len(feishu.messages) == 2


@pytest.mark.parametrize("end", ["sigterm", "claude killed", "stdout closed", "server stopped"])
def test_failure_never_approves(box, feishu, desk, end):
    desk.last_key(100)
    hook = box.ask(box.request(command="make"), desk.env)
    link = feishu.wait().link("allow")
    box.settle()
    if end == "stdout closed":
        hook.stdout.close()
        assert hook.wait(30) == 0
    else:
        {
            "sigterm": hook.terminate,
            "claude killed": lambda: (desk.process.kill(), desk.process.wait()),
            "server stopped": lambda: box.server("stop"),
        }[end]()
        assert hook.stdout.read() == b""
    if end != "server stopped":
        until(lambda: Browser().open(link).status == 410)
    box.settle()
    assert len(feishu.messages) == 1


def test_a_timeout_never_approves(box, feishu):
    box.configure(PERMISSION_REQUEST_TIMEOUT=1.5)
    assert decision(box.ask(box.request(command="make"))) is None
    assert "超时" in Browser().open(feishu.wait().link("allow"), {}).text


def test_a_hook_that_cannot_confirm_is_not_reported_as_success(box, feishu):
    box.tune(CONFIRM_SECONDS=0.3)
    hook = box.ask(box.request(command="make"))
    card = feishu.wait()
    hook.send_signal(signal.SIGSTOP)
    assert "没有确认" in press(card, "allow").text


def test_a_dropped_connection_still_gets_its_held_card(box, feishu, desk):
    hook = box.ask(box.request(command="make"), desk.env)
    box.requests_wait()
    desk.hang_up()
    desk.process.kill()
    desk.process.wait()
    hook.terminate()
    assert feishu.wait().buttons == {}


def test_a_card_that_cannot_be_sent_ends_the_wait_and_is_kept(box, feishu):
    feishu.secret = "not configured"
    assert decision(box.ask(box.request(command="make"))) is None
    box.configure(FEISHU_WEBHOOK_SECRET="not configured")
    assert "make" in feishu.wait().text
    assert feishu.wait().buttons == {}


# --- Where waiting holds the user up


@pytest.mark.smoke
def test_a_subagent_is_named_and_waited_for_until_the_first_key(box, feishu, desk):
    box.tune(DIALOG_GRACE_SECONDS=0.3)
    append(box.transcript.with_suffix("") / "subagents/agent-a1.meta.json", {"description": "Check the diff"})
    desk.last_key(100)
    hook = box.ask(box.request(command="make") | SUBAGENT, desk.env)
    card = feishu.wait()
    assert "reviewer (Check the diff)" in card.text
    assert keeps_waiting(hook)
    desk.last_key(0)
    assert decision(hook) is None
    assert "回到了电脑前" in Browser().open(card.link("allow")).text
    desk.last_key(100)
    assert feishu.wait(2).buttons == {}
    assert "make" in feishu.wait(2).text


def test_a_subagent_is_not_waited_for_at_the_desk(box, feishu, desk):
    assert decision(box.ask(box.request(command="make") | SUBAGENT, desk.env)) is None
    until(lambda: box.outbox)
    transcript = box.transcript.with_suffix("") / "subagents/agent-a1.jsonl"
    append(transcript, assistant(tool("Bash", "ours", command="make")), result("ours"))
    until(lambda: not box.outbox)
    assert feishu.attempts == []


def test_a_subagent_without_a_terminal_is_waited_for_two_minutes(home):
    assert server.seconds_to_wait(hook_event({**SUBAGENT, "cwd": str(home)}, INTERACTIVE)) == 120


@pytest.mark.parametrize(
    ("env", "from_chat", "seconds"),
    [
        (INTERACTIVE, False, 777),
        ({**INTERACTIVE, "CLAUDE_CODE_SESSION_ATTENDED": "0", "CLAUDE_JOB_DIR": "/job"}, False, 777),
        ({**HEADLESS, "CLAUDE_CODE_ENTRYPOINT": "claude-vscode"}, False, 777),
        (HEADLESS, True, 777),
        (HEADLESS, False, 55),
    ],
    ids=["terminal", "background", "IDE", "reply", "headless"],
)
def test_how_long_each_kind_of_session_waits(home, env, from_chat, seconds):
    waits = {"PERMISSION_REQUEST_TIMEOUT": "777", "PERMISSION_HEADLESS_WAIT": "55"}
    event = hook_event({"cwd": str(home)}, {**env, **waits})
    assert server.seconds_to_wait(event._replace(from_chat=from_chat)) == seconds


@pytest.mark.parametrize(
    "env",
    [
        {"CLAUDE_CODE_ENTRYPOINT": "cli", "CLAUDE_CODE_SESSION_ATTENDED": "0", "CLAUDE_JOB_DIR": "/job"},
        {"CLAUDE_CODE_ENTRYPOINT": "claude-vscode", "CLAUDE_CODE_SESSION_ATTENDED": "0"},
    ],
    ids=["background", "host"],
)
def test_sessions_whose_dialogs_wait_get_buttons(box, feishu, env):
    hook = box.ask(box.request(command="make"), env)
    press(feishu.wait(), "allow")
    assert decision(hook) == {"behavior": "allow"}


def test_a_headless_run_is_not_stalled_and_gets_one_card(box, feishu):
    for command in ("make", "make install"):
        assert box.fire(box.request(command=command), HEADLESS) == ""
    (card,) = feishu.messages
    assert card.buttons == {}
    assert "PERMISSION_HEADLESS_WAIT" in card.text


def test_a_headless_run_waits_when_told_to(box, feishu):
    hook = box.ask(box.request(command="make"), {**HEADLESS, "PERMISSION_HEADLESS_WAIT": "60"})
    press(feishu.wait(), "allow")
    assert decision(hook) == {"behavior": "allow"}
    assert decision(box.ask(box.request(command="ls"), {**HEADLESS, "PERMISSION_HEADLESS_WAIT": "1"})) is None


# --- The server


@pytest.mark.parametrize("fault", ["missing", "damaged", "port taken", "no socket"])
def test_without_a_server_the_card_has_no_buttons(box, feishu, fault):
    module = box.folder / "callback_server.py"
    {
        "missing": module.unlink,
        "damaged": lambda: module.write_text("def ("),
        "port taken": lambda: box.configure(CALLBACK_SERVER_PORT=feishu.server_address[1]),
        "no socket": lambda: (box.folder / "state/server.sock").mkdir(parents=True),
    }[fault]()
    assert box.fire(box.request(command="make deploy")) == ""
    card = feishu.wait()
    assert card.buttons == {}
    assert "make deploy" in card.text
    assert "请到终端处理" in card.text
    doctor = box.cli("doctor")
    assert doctor.returncode == (fault != "missing")
    why = {"missing": "need callback_server.py", "damaged": "is damaged", "port taken": "cannot listen"}
    assert why.get(fault, "did not start") in re.search("Buttons: .*", doctor.stdout)[0]


def test_200_hooks_at_once_start_one_server_and_each_get_their_own_answer(box, feishu):
    feishu.limits_rate = False
    box.tune(FIRST_WORD_SECONDS=60)  # they share the processors with other tests
    hooks = [box.ask(box.request(command=f"job {n};")) for n in range(200)]
    feishu.wait(200, timeout=120)
    assert box.processes("--on-demand") == [box.status()["pid"]]
    assert "200 waiting" in box.server("status").stdout
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(lambda card: press(card, "deny", reason=re.search(r"job \d+", card.text)[0]), feishu.messages))
    assert [decision(hook)["message"] for hook in hooks] == [f"job {n}" for n in range(200)]


def test_a_long_chinese_home_has_a_private_socket(tmp_path, feishu):
    with Sandbox(tmp_path.resolve(), home="很长的 主目录" * 12) as box:
        box.install("--webhook", feishu.url)
        hook = box.ask(box.request(command="make"))
        press(feishu.wait(2), "allow")
        assert decision(hook) == {"behavior": "allow"}
        assert stat.S_IMODE((box.folder / "state/server.sock").stat().st_mode) == 0o600


def test_a_killed_servers_socket_is_replaced_and_new_settings_apply_at_once(box, feishu):
    box.ask(box.request(command="one"))
    feishu.wait()
    box.settle()
    box.kill()
    box.ask(box.request(command="two"))
    feishu.wait(2)
    port = free_port()
    box.configure(CALLBACK_SERVER_PORT=port)
    hook = box.ask(box.request(command="three"))
    assert f":{port}/" in feishu.wait(3).link("allow")
    press(feishu.wait(3), "allow")
    assert decision(hook) == {"behavior": "allow"}
