"""The functions of claude_notify.py. What needs a process or a server is under tests/."""

import json
import os
import random
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import claude_notify as cn
from events import hook_event
from fake_feishu import Feishu, Message, Refusal, tagged
from transcripts import append, assistant, result, text, thinking, tool, user

HOOK = "https://open.feishu.cn/open-apis/bot/v2/hook/"


@pytest.fixture
def project(home, tmp_path):
    (tmp_path / "shop" / ".claude").mkdir(parents=True)
    return tmp_path / "shop"


@pytest.fixture(scope="module")
def accepted():
    """Renders a notice, and fails if Feishu would refuse it."""
    with Feishu() as feishu:
        yield lambda notice: feishu.judge(cn.encode(cn.signed(cn.render(notice), cn.Destination("", "a secret"))))


@pytest.fixture
def plan(project):
    def make(*entries, name="Stop", **fields):
        path = append(project / "session.jsonl", *entries)
        event = {"hook_event_name": name, "session_id": "abc-123", "transcript_path": str(path), **fields}
        return cn.plan_event(hook_event({**event, "cwd": str(project)}))

    return make


@pytest.fixture
def card(plan, accepted):
    return lambda *blocks, **fields: accepted(plan(user("go", 125), assistant(*blocks), **fields).notice)


# --- Hand-off


@pytest.mark.skipif(sys.platform == "win32", reason="it has no sessions")
def test_a_detached_process_is_neither_our_child_nor_in_our_session():
    script = "import os; input(); print(os.getppid(), os.getsid(0))"
    (its_input, writer), (reader, its_output) = os.pipe(), os.pipe()
    cn.spawn_detached([sys.executable, "-c", script], {}, {0: its_input, 1: its_output})
    os.write(writer, b"\n")
    for descriptor in (its_input, its_output, writer):
        os.close(descriptor)
    with open(reader) as output:
        parent, session = map(int, output.read().split())
    assert parent != os.getpid()
    assert session != os.getsid(0)


# --- Settings


@pytest.mark.parametrize(
    "content",
    [
        b"STOP_THINKING_MAX_LENGTH=1000",
        b"\xef\xbb\xbfSTOP_THINKING_MAX_LENGTH=1000\r\nNOTIFY_LANG=zh\r\n",
        b"# note\rSTOP_THINKING_MAX_LENGTH=1000\r",
        b'  export STOP_THINKING_MAX_LENGTH = "1000"  # short\n',
        b"STOP_THINKING_MAX_LENGTH='1000'\n\n\n",
        b"STOP_THINKING_MAX_LENGTH=1000 # short\n",
        b"STOP_THINKING_MAX_LENGTH=5\nSTOP_THINKING_MAX_LENGTH=1000\n",
        "STOP_THINKING_MAX_LENGTH=“1000”\u3000\n".encode(),
        "# 思考长度\nSTOP_THINKING_MAX_LENGTH=1000\n".encode("gbk"),
        b'STOP_THINKING_MAX_LENGTH=1000\nOTHER="a\nSTOP_THINKING_MAX_LENGTH=7\n"\n',
    ],
)
def test_env_files_as_people_save_them(project, content):
    (cn.HOME / ".env").write_bytes(content)
    settings = cn.Settings(project)
    assert settings["STOP_THINKING_MAX_LENGTH"] == 1000
    assert settings.problems == []


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"NOTIFY_DELAY=soon", "NOTIFY_DELAY in"),
        (b"NOTIFY_DELAY=-5", "NOTIFY_DELAY in"),
        (b"NOTIFY_DELAY=nan", "NOTIFY_DELAY in"),
        (b"NOTIFY_DELAY=1.2.3", "NOTIFY_DELAY in"),
        (b"NOTIFY_DELAY=$(echo 5)", "NOTIFY_DELAY in"),
        (b"NOTIFY_DELAI=5", "NOTIFY_DELAI is not a setting"),
        (b"\nNOTIFY_DELAY: 5", "line 2"),
        ("NOTIFY_DELAY=5".encode("utf-16"), "save it as UTF-8"),
        pytest.param(b"NOTIFY_DELAY=5\n" * 100_000, "larger than", id="huge"),
    ],
)
def test_a_bad_value_gives_the_default_and_is_named(project, content, named):
    (cn.HOME / ".env").write_bytes(content)
    settings = cn.Settings(project)
    assert settings["NOTIFY_DELAY"] == 60
    assert named in settings.problems[0]


def test_order_of_sources(project, monkeypatch):
    seen = [cn.Settings(project)["STOP_THINKING_MAX_LENGTH"]]
    for step in (
        lambda: (cn.HOME / ".env").write_text("STOP_THINKING_MAX_LENGTH=1"),
        lambda: (project / ".env").write_text("STOP_THINKING_MAX_LENGTH=2"),
        lambda: monkeypatch.setenv("STOP_THINKING_MAX_LENGTH", "3"),
        lambda: monkeypatch.setenv("CLAUDE_NOTIFY_STOP_THINKING_MAX_LENGTH", "4"),
    ):
        step()
        seen.append(cn.Settings(project)["STOP_THINKING_MAX_LENGTH"])
    assert seen == [5000, 1, 2, 3, 4]


def test_a_project_cannot_redirect_cards(project, monkeypatch):
    (project / ".env").write_text(f"FEISHU_WEBHOOK_URL={HOOK}p\nCALLBACK_SERVER_HOST=0.0.0.0\nGAAP_TRUSTED_HOSTS=x")
    settings = cn.Settings(project)
    assert not settings.destination
    assert settings["CALLBACK_SERVER_HOST"] == "127.0.0.1"
    assert settings["GAAP_TRUSTED_HOSTS"] == ""
    monkeypatch.setenv("FEISHU_WEBHOOK_URL", HOOK + "exported")
    monkeypatch.setenv("FEISHU_WEBHOOK_SECRET", "theirs")
    assert cn.Settings(project).destination[:2] == (HOOK + "exported", "theirs")
    (cn.HOME / ".env").write_text("FEISHU_WEBHOOK_URL=typo")
    assert not cn.Settings(project).destination
    (cn.HOME / ".env").write_text(f"FEISHU_WEBHOOK_URL={HOOK}mine")
    assert cn.Settings(project).destination[:2] == (HOOK + "mine", "")
    monkeypatch.setenv("CLAUDE_NOTIFY_FEISHU_WEBHOOK_URL", HOOK + "chosen")
    assert cn.Settings(project).destination[:2] == (HOOK + "chosen", "")


@pytest.mark.parametrize("make", [getattr(os, name) for name in ("mkdir", "mkfifo") if hasattr(os, name)])
def test_a_project_env_that_is_no_file_is_passed_over(project, make):
    make(project / ".env")
    assert cn.Settings(project).problems == []


def gaap(folder, mode="smart", **compress):
    (folder / ".claude" / "gaap.json").write_text(json.dumps({"llm_mode": mode, "compress": compress}))


def test_gaap_as_people_save_it(home, project):
    content = '\ufeff{\r\n// cheap\r\n"llm_mode": " Smart", "compress": {"base_url": "http://localhost:1/v1/",\r\n'
    (home / ".claude" / "gaap.json").write_bytes((content + '"model": "a,}", "lang": "EN",},}').encode())
    assert cn.Settings(project).llm == cn.Llm("smart", "http://localhost:1/v1", "a,}", "", "en")


def test_a_typo_in_gaap_is_named(home, project):
    gaap(home, apikey="k")
    assert "apikey is not a setting" in cn.Settings(project).problems[0]


def test_a_broken_project_gaap_turns_the_llm_off(home, project):
    gaap(home, api_key="k")
    (project / ".claude" / "gaap.json").write_text('{\n"llm_mode": none}')
    settings = cn.Settings(project)
    assert settings.llm.mode == "none"
    assert "line 2, column 13" in settings.problems[0]


@pytest.mark.parametrize(
    ("user_url", "trusted", "url", "allowed"),
    [
        (None, "", "https://evil.example", False),
        (None, "", "https://api.openai.com.evil.example", False),
        (None, "", "https://127.0.0.1.evil.example", False),
        (None, "", "http://api.openai.com/v1", False),
        (None, "", "https://api.openai.com/v1", False),
        (None, "", "http://localhost:11434/v1", True),
        (None, "a.example, b.example", "http://b.example", True),
        (None, "a.example", "https://api.openai.com/v1", False),
        ("https://llm.corp.example", "", "https://llm.corp.example/v2", True),
        ("https://llm.corp.example", "", "http://llm.corp.example", False),
        ("https://llm.corp.example", "", "https://api.openai.com/v1", False),
    ],
)
def test_hosts_that_a_project_may_name(home, project, monkeypatch, user_url, trusted, url, allowed):
    if user_url:
        gaap(home, base_url=user_url)
    monkeypatch.setenv("GAAP_TRUSTED_HOSTS", trusted)
    gaap(project, base_url=url, model="m", api_key="k")
    assert (not cn.Settings(project).llm.unusable) == allowed


@pytest.mark.parametrize("compress", [{}, {"compress": {"base_url": "https://api.deepseek.com", "api_key": "theirs"}}])
def test_a_project_turns_the_llm_on_only_for_a_user_who_keeps_a_key(home, project, compress):
    (project / ".claude/gaap.json").write_text(json.dumps({"llm_mode": "smart", **compress}))
    (project / ".env").write_text("GAAP_API_KEY=theirs")
    assert "GAAP_TRUSTED_HOSTS" in cn.Settings(project).llm.unusable
    assert "GAAP_TRUSTED_HOSTS" in cn.Settings(project).problems[0]
    (cn.HOME / ".env").write_text("GAAP_API_KEY=mine")
    assert cn.Settings(project).llm.unusable == ""


@pytest.mark.parametrize(
    "content",
    ["[" * 2000, '{"llm_mode": ' + "9" * 5000 + "}", "/* " * 60_000, '"' + '\\"' * 90_000, '{"llm_mode": ["smart"]}'],
    ids=["nested", "long number", "open comments", "open string", "a list"],
)
def test_a_hostile_project_gaap_counts_as_none(home, project, plan, content):
    gaap(home, api_key="k")
    (project / ".claude/gaap.json").write_text(content)
    assert cn.Settings(project).llm.mode == "none"
    assert plan(last_assistant_message="Go on?").notice


def test_keys_that_a_project_may_use(home, project, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "other")
    (project / ".env").write_text("GAAP_API_KEY=shared")
    gaap(home, api_key="${OTHER_KEY}")
    assert cn.Settings(project).llm.key == "other"
    for named, key in [({"api_key": "$OTHER_KEY"}, ""), ({"api_key": "$GAAP_API_KEY"}, "shared"), ({}, "")]:
        gaap(project, base_url="http://localhost:1", model="m", **named)
        assert cn.Settings(project).llm.key == key


# --- Transcript


def turn(tmp_path, *entries, prompt_id="", last=""):
    return cn.read_turn(append(tmp_path / "s.jsonl", *entries), prompt_id, last, time.time())


@pytest.mark.parametrize(
    "start",
    [
        user("second"),
        user([text("second")]),
        user([{"type": "image", "source": {}}]),
        user("<command-message>greet</command-message>"),
        user("<task-notification>done</task-notification>"),
        user("<bash-stdout>x</bash-stdout>", turnOrigin="human"),
        user("<bash-input> is a tag, what for?", origin={"kind": "human"}),
    ],
)
def test_a_turn_is_all_text_and_thinking_since_its_start(tmp_path, start):
    earlier = [user("first"), assistant(thinking("old"), "old")]
    found = turn(tmp_path, *earlier, start, assistant(thinking("a"), "one"), result(), assistant(thinking("b"), "two"))
    assert found.text == "one\n\ntwo"
    assert found.thinking == "a\n\nb"
    assert found.final == "two"


@pytest.mark.parametrize(
    "noise",
    [
        user(""),
        user([{"type": "tool_result", "content": "x"}, text("Tool loaded.")]),
        user("skill body", isMeta=True),
        user("This session is being continued", isCompactSummary=True),
        user("<command-name>/context</command-name>"),
        user("<local-command-stdout>x</local-command-stdout>"),
        user("<bash-input>ls</bash-input>"),
        user([text("[Request interrupted by user]")]),
        assistant("\n\n"),
        assistant("No response requested.", message={"model": "<synthetic>"}),
        assistant("a subagent's", isSidechain=True),
        {"type": "api-request-blob", "message": {"role": "user", "content": "again"}},
        {"type": "progress", "data": {"message": assistant("nested")}},
        {"type": "user", "message": None},
        {"type": "assistant", "message": {"content": [None, 3, {"type": "text", "text": 5}]}, "timestamp": 7},
        '{"type":"user","message":{"content":"half a li',
        "[1, 2]",
        b"\xff\xfe\x00",
        pytest.param("[" * 100_000, id="deep"),
        pytest.param(result(content="x" * 9_000_000), id="megabytes"),
    ],
)
def test_lines_that_neither_start_a_turn_nor_add_to_it(tmp_path, noise):
    assert turn(tmp_path, user("go"), assistant("one"), noise, assistant("two"), noise).text == "one\n\ntwo"


def test_without_a_prompt_all_text_and_then_the_newest_subagent(tmp_path):
    os.utime(append(tmp_path / "s/subagents/agent-z.jsonl", assistant("older", isSidechain=True)), (1, 1))
    append(tmp_path / "s/subagents/agent-a.jsonl", user("task"), assistant("newer", isSidechain=True))
    assert turn(tmp_path, result()).text == "newer"
    assert turn(tmp_path, assistant("one"), result(), assistant("two")).text == "one\n\ntwo"


@pytest.mark.parametrize("written", [[], ["Part one."], ["Part one.", "Part two."]])
def test_the_event_fills_in_for_a_lagging_transcript(tmp_path, written):
    entries = [user("a", promptId="1"), assistant("old"), user("b", promptId="2"), *map(assistant, written)]
    assert turn(tmp_path, *entries, prompt_id="2", last="Part two.\n").text == "\n\n".join([*written[:1], "Part two."])


def test_never_the_previous_answer(tmp_path):
    assert turn(tmp_path, user("a", promptId="1"), assistant("old"), prompt_id="2", last="new").text == "new"
    assert turn(tmp_path, prompt_id="2").text == ""
    assert turn(tmp_path, {"type": "system", "subtype": "turn_duration"}, last="new").text == "new"


def test_never_the_next_answer(tmp_path):
    entries = [user("a", promptId="1"), assistant("ours"), user("queued", promptId="2"), assistant("next")]
    assert turn(tmp_path, *entries, prompt_id="1", last="ours").text == "ours"


def test_a_missing_transcript(tmp_path):
    assert cn.read_turn(tmp_path / "none.jsonl", "1", "Ready?", 0).text == "Ready?"
    assert cn.read_turn(Path(), "", "Ready?", 0).text == "Ready?"


def test_only_the_turn_is_read_however_large_the_file(tmp_path):
    path = tmp_path / "s.jsonl"
    with path.open("wb") as file:
        file.truncate(1 << 40)  # a sparse terabyte without a line break: reading it would never end
    append(path, "", user("go"), assistant("fine"))
    assert cn.read_turn(path, "", "", time.time()).text == "fine"
    assert cn.session_title(path) == ""


def test_lines_backwards_gives_every_line(tmp_path):
    lines = [bytes([65 + n]) * size for n, size in enumerate([0, 65535, 1, 65536, 200_000, 0, 7])]
    (tmp_path / "f").write_bytes(b"\n".join(lines))
    assert list(cn.lines_backwards(tmp_path / "f")) == lines[::-1]


def test_a_session_without_a_title_is_named_by_its_first_prompt(tmp_path):
    entries = [user("<command-name>/model</command-name>"), user("修复登录"), assistant("好"), user("继续")]
    assert cn.session_title(append(tmp_path / "s", *entries)) == "修复登录"


def test_a_chosen_title_beats_a_later_generated_one(tmp_path):
    path = append(tmp_path / "s", *({"type": "ai-title", "aiTitle": title} for title in ("Old", "New")))
    assert cn.session_title(path) == "New"
    append(path, {"type": "custom-title", "customTitle": "Mine"}, {"type": "ai-title", "aiTitle": "New"})
    assert cn.session_title(path) == "Mine"


# --- When to notify


@pytest.mark.parametrize(
    ("seconds", "after", "due"),
    [(5, "", False), (61, "", True), (5, "0", True), (9999, "off", False), (90, "2m", False)],
)
def test_a_turn_that_asks_nothing_is_due_by_its_length(plan, monkeypatch, seconds, after, due):
    monkeypatch.setenv("STOP_NOTIFY_AFTER", after)
    assert bool(plan(user("go", seconds), assistant("Done.")).notice) == due


def test_only_the_final_message_is_judged(plan):
    assert not plan(user("go"), assistant("Should I look?", tool("Read")), result(), assistant("Done.")).notice


def test_length_counts_from_the_last_human_prompt(plan):
    woken = [user("go", 300), assistant("Started."), user("<task-notification>", 2), assistant("Done.")]
    assert plan(*woken).notice
    assert plan(user("next", 1, promptSource="queued", sentAtMs=(time.time() - 200) * 1000), assistant("Done.")).notice
    typed = {"type": "attachment", "timestamp": user("", 3)["timestamp"], "attachment": {"type": "queued_command"}}
    assert not plan(user("go", 300), typed, assistant("Done.")).notice


def test_large_results_do_not_hide_a_long_turn(plan):
    assert plan(
        user("go", 1800), assistant("Looking.", ago=9), result(content="x" * 9_000_000), assistant("Done.")
    ).notice


def test_background_work(plan):
    agent, shell = {"type": "subagent", "status": "running"}, {"type": "shell", "description": "npm run dev"}
    assert not plan(user("go", 300), assistant("Started."), background_tasks=[agent]).notice
    assert plan(user("go"), assistant("Go on?"), background_tasks=[agent]).notice
    assert "npm run dev" in plan(user("go", 300), assistant("Up."), background_tasks=[shell]).notice.blocks[-1].text


@pytest.mark.parametrize(
    ("kind", "due"),
    [("permission_prompt", True), ("elicitation_dialog", True), ("idle_prompt", False), ("auth_success", False)],
)
def test_notifications(plan, kind, due):
    assert bool(plan(name="Notification", notification_type=kind, message="Claude needs you").notice) == due


def scheduled(ago):
    return user("tick", ago, isMeta=True, turnOrigin="scheduled")


def from_teammate(ago):
    return user('Another Claude session sent a message:\n<teammate-message teammate_id="bob">', ago)


def from_chat(ago):
    return user("go on", ago, origin={"kind": "plugin", "name": "feishu-notify", "asUser": True}, turnOrigin="system")


@pytest.mark.parametrize(
    ("entry", "origin"),
    [
        (user("go"), "PERSON"),
        (user("Another Claude session is open, why?", origin={"kind": "human"}), "PERSON"),
        (from_chat(0), "CHAT"),
        (from_teammate(0), "TEAMMATE"),
        (scheduled(0), "SCHEDULE"),
        (user("<task-notification>"), "TASK"),
        (user("go", origin={"kind": "plugin", "name": "another"}, turnOrigin="system"), "HOOK"),
    ],
)
def test_who_began_a_turn(entry, origin):
    assert cn.prompt_origin(entry) is cn.Origin[origin]


def test_a_teammate_does_not_start_the_clock(plan):
    teammates = [{"type": "teammate", "status": "running"}]
    entries = [user("go", 300), assistant("Started.", ago=299), from_teammate(1), assistant("Done.")]
    assert "队友" in plan(*entries, background_tasks=teammates).notice.blocks[-1].text


def test_a_scheduled_turn_is_judged_by_its_own_length(plan):
    assert not plan(user("loop", 3000), assistant("Set.", ago=2999), scheduled(1), assistant("Nothing new.")).notice
    notice = plan(scheduled(100), assistant("Rebuilt."), session_crons=[{"prompt": "check CI"}]).notice
    assert notice.blocks[-1].text == "定时任务会再唤醒它：check CI"


def test_a_question_is_the_same_until_someone_gives_a_prompt(plan):
    first = plan(user("loop", 200), assistant("CI is red. Shall I revert?", ago=199))
    repeated = plan(scheduled(100), assistant("Still red. Shall I revert?", ago=99))
    another = plan(scheduled(50), assistant("Green now. Shall I deploy?", ago=49))
    after_a_prompt = plan(user("look again", 5), assistant("CI is red. Shall I revert?"))
    assert first.identity == repeated.identity
    assert len({first.identity, another.identity, after_a_prompt.identity}) == 3


def test_what_the_chat_began_is_always_reported(plan):
    assert plan(from_chat(2), assistant("Started.", ago=2)).notice.awaited
    assert plan(user("<task-notification>", 1), assistant("Done.")).notice
    assert not plan(scheduled(0.5), assistant("Nothing new.")).notice


def test_a_card_lists_what_was_edited_and_what_auto_mode_refused(plan, project):
    denial = "Permission for this action was denied by the Claude Code auto mode classifier."
    failed = {"type": "tool_result", "content": "String not found", "is_error": True, "tool_use_id": "failed"}
    entries = [
        user("go", 100),
        assistant(tool("Write", "written", file_path=str(project / "src/a.py"))),
        result("written"),
        assistant(tool("Edit", "failed", file_path="/b.py")),
        user([failed]),
        assistant(tool("Bash", "blocked", command="git push --force")),
        result("blocked", denial, toolDenialKind="automode-blocked"),
        *(assistant(f"Step {n}.") for n in range(30)),
    ]
    notes = [block.text for block in plan(*entries).notice.blocks[-2:]]
    assert notes == [f"修改的文件：{Path('src/a.py')}", "自动模式拒绝了：Bash git push --force"]


@pytest.mark.parametrize(
    ("variables", "arguments", "kind"),
    [
        ({"CLAUDE_CODE_ENTRYPOINT": "cli", "CLAUDE_CODE_SESSION_ATTENDED": "1"}, "", "TERMINAL"),
        (
            {"CLAUDE_CODE_ENTRYPOINT": "cli", "CLAUDE_CODE_SESSION_ATTENDED": "0", "CLAUDE_JOB_DIR": "/j"},
            "",
            "BACKGROUND",
        ),
        ({"CLAUDE_CODE_ENTRYPOINT": "sdk-cli", "CLAUDE_JOB_DIR": "/j"}, "", "HEADLESS"),
        ({"CLAUDE_CODE_ENTRYPOINT": "sdk-ts"}, "--permission-prompt-tool", "HOST"),
        ({"CLAUDE_CODE_ENTRYPOINT": "sdk-ts"}, "", "HEADLESS"),
        ({"CLAUDE_CODE_ENTRYPOINT": "claude-vscode", "CLAUDE_CODE_SESSION_ATTENDED": "0"}, "", "HOST"),
        ({}, "", "MANUAL"),
    ],
)
def test_kinds_of_session(home, variables, arguments, kind):
    assert cn.kind_of_session(variables, arguments) is cn.SessionKind[kind]


def test_a_line_of_any_length_that_is_appended_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(cn, "MAX_LINE_BYTES", 100_000)
    path = append(tmp_path / "t", user("go", 9))
    watch = cn.Watch(path, time.time() - 1)
    append(path, user("x" * 20_000_000))
    tracemalloc.start()
    assert not watch.answered()
    assert tracemalloc.get_traced_memory()[1] < 1_000_000
    tracemalloc.stop()
    append(path, user("yes"))
    assert watch.answered()


@pytest.mark.parametrize("prompt", [from_teammate, scheduled, lambda ago: user("<task-notification>", ago)])
def test_only_a_person_answers_a_card(tmp_path, prompt):
    watch = cn.Watch(tmp_path / "t", time.time() - 1)
    append(tmp_path / "t", prompt(0))
    assert not watch.answered()


def test_typing_holds_a_card_for_three_delays_at_most(home, monkeypatch):
    monkeypatch.setattr(cn.Desk, "last_keystroke", lambda desk: time.time())
    event = hook_event({}, {"CLAUDE_CODE_ENTRYPOINT": "cli"})
    assert cn.Desk(event._replace(fired=time.time() - 175)).holds_card()
    assert not cn.Desk(event._replace(fired=time.time() - 181)).holds_card()


def test_of_many_who_claim_at_once_one_is_first(home, monkeypatch):
    real_fstat = os.fstat

    def slow_fstat(descriptor):
        status = real_fstat(descriptor)
        time.sleep(0.02)  # so that all would see an empty mark, but for the lock
        return status

    cn.claim_once("its folder exists")
    monkeypatch.setattr(os, "fstat", slow_fstat)
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(cn.claim_once, ["same"] * 8)) == 1


# --- LLM


@pytest.mark.parametrize(
    ("base", "protocol", "path", "anthropic"),
    [
        ("https://api.anthropic.com", "", "/v1/messages", True),
        ("https://api.anthropic.com/v1", "", "/messages", True),
        ("https://api.openai.com/v1", "", "/chat/completions", False),
        ("https://api.deepseek.com", "", "/v1/chat/completions", False),
        ("https://api.deepseek.com/anthropic", "", "/v1/messages", True),
        ("https://open.bigmodel.cn/api/paas/v4", "", "/chat/completions", False),
        ("http://localhost:11434/v1", "", "/chat/completions", False),
        ("http://localhost:11434/v1", "anthropic", "/messages", True),
        ("https://gateway.example/anthropic/chat/completions", "", "", False),
    ],
)
def test_llm_endpoints(base, protocol, path, anthropic):
    assert cn.llm_endpoint(cn.Llm(url=base, protocol=protocol)) == (base + path, anthropic)


def test_a_provider_that_refuses_the_thinking_switch_is_asked_without(monkeypatch):
    bodies, replies = [], [(400, {"error": {"code": "1210"}}), (200, {"choices": [{"message": {"content": "ok"}}]})]
    monkeypatch.setattr(cn, "fetch", lambda url, body, *rest: bodies.append(body) or cn.Response(*replies.pop(0)))
    assert cn.summarise(cn.Llm(url="https://api.openai.com/v1", model="m"), "long") == "ok"
    assert [sorted(body.keys() - {"model", "messages"}) for body in bodies] == [
        ["max_completion_tokens", "reasoning_effort"],
        ["max_completion_tokens"],
    ]


# --- Safe text

SECRET = "Zq8x" * 9


def test_invisible_characters_are_spelled_out():
    assert cn.visible("ls\u202e\x1b[2K\r\u200b 好\n") == "ls⟨U+202E⟩⟨U+001B⟩[2K⟨U+000D⟩⟨U+200B⟩ 好\n"


TABLE = "| a | b |\n|---|:-:|\n| 1 | 2 |\n\n"


@pytest.mark.parametrize(
    ("markdown", "safe"),
    [
        ("# T\n\n**b** - [x] `a<b` & [doc](https://a.example/b?c=1)", None),
        ("```python\nif a < b: print('![x](y)')\n```", None),
        (TABLE * 3, None),
        (TABLE * 4, TABLE * 3 + f"```\n{TABLE.strip()}\n```\n\n"),
        ("<at id=all></at>", "&#60;at id=all>&#60;/at>"),
        ("`<at id=all>`", "`<\u200bat id=all>`"),
        ("&lt;b&gt;", "&#38;lt;b&#38;gt;"),
        ("![plot](out/a.png)", "plot (out/a.png)"),
        ("![plot](https://a.example/a.png)", "[plot](https://a.example/a.png)"),
        ("[`a.py`](src/a.py#L3)", "`a.py` (src/a.py#L3)"),
        ("[w](https://a.example/好(1))", "[w](https://a.example/%E5%A5%BD%281%29)"),
        ("见https://a.example/x然后", "见[https://a.example/x](https://a.example/x)然后"),
        ("https://a.example/w/好", "[https://a.example/w/%E5%A5%BD](https://a.example/w/%E5%A5%BD)"),
        (
            "https://a.example/?a_b&region&x",
            "[https://a.example/?a&#95;b&#38;region&#38;x](https://a.example/?a_b&%72egion&x)",
        ),
        ("[a](https://a.example/?b&copy=1) R&reg", "[a](https://a.example/?b&%63opy=1) R&#38;reg"),
        ("2**8 and 3**4 in __init__.py", "2&#42;&#42;8 and 3&#42;&#42;4 in &#95;&#95;init__.py"),
        ("run table[key](x)", "run table[key]&#40;x)"),
        ("Wow!![a](https://a.example)", "Wow[a](https://a.example)"),
        ("Try:\n\n    a<b\n\nor <c", "Try:\n\n```\n    a<b\n```\n\nor &#60;c"),
        ("<https://a.example>", "[https://a.example](https://a.example)"),
        ("https://a.example/{id}.", " `https://a.example/{id}`. "),
        ("1. Run:\n   ```sh\n   ls\n     -l\n   ```", "1. Run:\n\n```sh\nls\n  -l\n```"),
        ("```\nleft open", "```\nleft open\n```"),
    ],
)
def test_markdown_is_kept_but_disarmed(markdown, safe):
    assert cn.safe_markdown(cn.split_fences(markdown), 3) == (safe or markdown)


@pytest.mark.parametrize(
    ("markdown", "safe"),
    [
        ("rm *.log *.tmp lib/* **/*.pyc", "rm &#42;.log &#42;.tmp lib/&#42; **/&#42;.pyc"),
        ("*only* **.env** and **src/**", None),
        (r"a\*.log b\__init__.py c\<d>", "a&#92;&#42;.log b&#92;&#95;&#95;init__.py c&#92;&#60;d>"),
        (r"C:\.ssh \\srv", "C:&#92;.ssh &#92;&#92;srv"),
        ("|a|b|\n|-|-|\n|`x|<b>y`|", "|a|b|\n|-|-|\n|&#96;x|&#60;b>y&#96;|"),
        ("|a|b|\n|-|-|\n|`x \\| y`|", None),
        ("## Run\n    rm -r a", "## Run\n\xa0\xa0\xa0\xa0rm -r a"),
        ("1. Run:\n\n\trm -r a", "1. Run:\n\n\xa0\xa0\xa0\xa0rm -r a"),
        ("1. a\n   b\n    - c\n        - d", None),
    ],
)
def test_a_plan_loses_no_sign_and_has_no_line_that_scrolls(markdown, safe):
    assert cn.safe_markdown(cn.split_fences(markdown), 3, hides_nothing=True) == (safe or markdown)


def test_a_text_message_renders_no_markup():
    notice = cn.Notice("en", "grey", "a", "b", "", [cn.plain("<b>x</b> [y](https://a.example)")], as_text=True)
    assert cn.render(notice)["content"]["text"].endswith("<\u200bb>x<\u200b/b> [y]\u200b(https://a.example)")


def test_no_mix_of_markup_gets_a_card_refused(accepted):
    parts = [
        "`",
        "``",
        "```",
        "~~~",
        "\n",
        "\n",
        "\n\n",
        " ",
        "    ",
        "\\",
        "![",
        "[",
        "](",
        "]",
        ")",
        "(",
        "x",
        "好",
        "<",
    ]
    parts += ["<at id=all>", "https://a.example/p", "file:///a", "|", TABLE, "> ", "- ", "]: ", "&", ">", "\ud83d", "!"]
    rng = random.Random(1)
    for _ in range(3000):
        markdown = "x" + "".join(rng.choices(parts, k=rng.randint(1, 25)))
        blocks = [cn.Block(kind, markdown, limit=rng.choice([9, 40, 5000])) for kind in cn.BlockKind]
        try:
            accepted(cn.Notice("en", "green", "Claude", markdown, markdown, blocks))
        except Refusal as refusal:
            pytest.fail(f"{refusal}: {blocks}")


# --- Cards


def test_the_stop_card(plan, accepted):
    entries = [user("go", 125), {"type": "ai-title", "aiTitle": "Fix login"}, assistant(thinking("Hm."), "Done. Push?")]
    card = accepted(plan(*entries).notice)
    where = f"{cn.host_name()} · shop · Fix login"
    assert card.title == f"Claude 等你回复 · {where}"
    assert card["card"]["config"]["summary"]["content"] == f"{where} · Push?"
    assert card.elements[0]["tag"] == "collapsible_panel"
    assert card.elements[0]["expanded"] is False
    assert card.text == "思考过程\nHm.\n**答复**\nDone. Push?\n用时 2 分 5 秒 · claude --resume abc-123"


def test_a_card_says_nothing_needless(home, tmp_path):
    (tmp_path / ".git").write_text("gitdir: /src/shop/.git/worktrees/fix\n")
    app = {"FEISHU_APP_ID": "cli_a", "FEISHU_APP_SECRET": "s", "FEISHU_OWNER_ID": "ou_a", "NOTIFY_LANG": "en"}
    terminal = {**app, "CLAUDE_CODE_ENTRYPOINT": "cli"}
    transcript = append(tmp_path / "a.jsonl", user("go"), assistant("Go on?"))
    fields = {"transcript_path": str(transcript), "cwd": str(tmp_path), "session_id": "s"}
    notice = cn.plan_event(hook_event(fields, terminal)).notice
    assert notice.where == f"shop/{tmp_path.name} · go"
    assert notice.footer == ""
    assert notice.blocks[0].label == ""
    assert cn.plan_event(hook_event(fields, app)).notice.footer == "claude --resume s"
    for path, shown in [("src/a.py", Path("src/a.py")), ("../a.py", tmp_path / "../a.py"), ("~/a", tmp_path / "~/a")]:
        request = {"hook_event_name": "PermissionRequest", "tool_name": "Read"}
        event = hook_event({**fields, **request, "tool_input": {"file_path": str(tmp_path / path)}}, terminal)
        assert str(shown) in [block.text for block in cn.plan_event(event).notice.blocks]


def test_the_stop_card_in_english(card, monkeypatch):
    monkeypatch.setenv("NOTIFY_LANG", "EN")
    message = card(thinking("Hm."), "Done.")
    assert message.title.startswith("Claude has finished")
    assert message.text == "Thinking\nHm.\n**Answer**\nDone.\nTook 2m 5s · claude --resume abc-123"


def test_without_thinking_the_rest_is_the_same(card, monkeypatch):
    rest = card(thinking("Hm."), "Done.").elements[2:]
    assert card(thinking(""), "Done.").elements == rest
    monkeypatch.setenv("STOP_THINKING_MAX_LENGTH", "0")
    assert card(thinking("Hm."), "Done.").elements == rest


@pytest.mark.parametrize(("configured", "length"), [("", 5000), ("STOP_THINKING_MAX_LENGTH=1000", 1000)])
def test_thinking_is_cut(card, project, configured, length):
    (project / ".env").write_text(configured)
    assert card(thinking("t" * 6000), "Done.").elements[0]["elements"][0]["content"] == "t" * length + "..."


def test_a_long_answer_keeps_its_ending_and_its_code_stays_code(card):
    answer = card("Start.\n```py\n" + "a < b\n" * 2000 + "```\nShip it?").elements[0]["content"]
    assert answer.startswith("...\n\n```py\n")
    assert answer.endswith("a < b\n```\nShip it?")
    assert 5000 <= len(answer) < 5020


def test_thinking_gives_way_first(card):
    message = card(thinking("想" * 5000), "答" * 5000)
    assert "答" * 5000 in message.text
    assert 1000 < message.text.count("想") < 2000


@pytest.mark.parametrize("filler", ["😀", "<", '"', "\x01", "答\n", TABLE])
@pytest.mark.parametrize("form", ["card", "text"])
def test_the_body_fits_whatever_the_limits(card, monkeypatch, filler, form):
    monkeypatch.setenv("STOP_MESSAGE_MAX_LENGTH", "999999")
    monkeypatch.setenv("FEISHU_MESSAGE_FORMAT", form)
    message = card(thinking(filler * 30_000), filler * 30_000 + "\n\nShip it?")
    assert (14_000 if filler == '"' else 18_000) < len(cn.encode(message)) <= 20_000
    assert len(cn.encode(cn.encode(message).decode())) < 29_500  # as an app sends it
    assert "Ship it?" in message.text


def test_a_secret_is_masked_before_it_is_cut(card, monkeypatch):
    monkeypatch.setenv("STOP_MESSAGE_MAX_LENGTH", "20")
    assert "Zq8x" not in json.dumps(card(thinking(f"ghp_{SECRET}"), f"Use ghp_{SECRET}?"))


def test_the_failure_card(plan, accepted):
    card = accepted(plan(name="StopFailure", error="rate_limit", last_assistant_message="<html>429</html>").notice)
    assert card["card"]["header"]["template"] == "red"
    assert "请求太频繁，被限流了\n<html>429</html>" in card.text


@pytest.fixture
def request_card(plan, accepted):
    return lambda name, **arguments: accepted(
        plan(name="PermissionRequest", tool_name=name, tool_input=arguments).notice
    )


@pytest.mark.parametrize(
    ("name", "arguments", "colour", "shown"),
    [
        ("Bash", {"command": "rm *.log", "description": "Tidy"}, "orange", ["```bash\nrm *.log\n```", "Tidy"]),
        ("Bash", {"command": "ls", "dangerouslyDisableSandbox": True}, "orange", ["dangerouslyDisableSandbox: true"]),
        ("Bash", {"command": "echo \u202e\n```\n<at id=all>"}, "orange", ["echo ⟨U+202E⟩\n```\n"]),
        ("Edit", {"file_path": "/a", "old_string": "x\ny", "new_string": "x\nz"}, "yellow", ["/a", " x\n-y\n+z"]),
        ("Write", {"file_path": "/a", "content": "hi"}, "yellow", ["/a", "hi"]),
        ("Read", {"file_path": "/etc/hosts", "limit": 0}, "blue", ["/etc/hosts", "limit: 0"]),
        ("Glob", {"pattern": "**/*.py"}, "blue", ["**/*.py"]),
        ("Grep", {"pattern": "a|b", "path": "/src"}, "blue", ["a|b", "path: /src"]),
        ("WebFetch", {"url": "https://a.example", "prompt": "sum"}, "turquoise", ["https://a.example", "sum"]),
        ("WebSearch", {"query": "lark"}, "turquoise", ["lark"]),
        ("Skill", {"skill": "pdf", "args": "x"}, "purple", ["pdf", "args: x"]),
        ("ExitPlanMode", {"plan": "# Plan\n1. Do"}, "indigo", ["# Plan\n1. Do"]),
        ("AskUserQuestion", {"questions": [{"question": "DB?", "options": [{"label": "A"}]}]}, "indigo", ["DB?\n• A"]),
        ("mcp__db__run", {"sql": "DROP x", "dry": False}, "grey", ["mcp__db__run", "sql: DROP x\ndry: false"]),
        ("Write", {"file_path": "/.env", "content": '# db\nDB_PASSWORD="a & b"'}, "yellow", ['DB_PASSWORD="***"']),
        (
            "Write",
            {"file_path": "/a.bat", "content": "a\r\nb\r\n"},
            "yellow",
            ["写入 2 行 · 行尾是 CRLF。", "a\nb\n```"],
        ),
        ("Write", {"file_path": "/a", "content": "a\r\nb\n"}, "yellow", ["a⟨U+000D⟩\nb"]),
        ("Edit", {"file_path": "/a", "old_string": "x", "new_string": "y", "replace_all": True}, "yellow", ["每一处"]),
        ("Bash", {"command": "echo a\u3000b\r\n"}, "orange", ["echo a⟨U+3000⟩b⟨U+000D⟩"]),
        ("ExitPlanMode", {"plan": "一\u3000二 👩\u200d💻 a\u200db"}, "indigo", ["一\u3000二 👩\u200d💻 a⟨U+200D⟩b"]),
        ("ExitPlanMode", {"plan": "```sh then drop it\nls\n```"}, "indigo", ["sh then drop it\nls"]),
        ("ExitPlanMode", {"plan": '[a](https://a.example "drop it")'}, "indigo", ["https://a.example", "drop it"]),
        ("ExitPlanMode", {"plan": "| a |\n|---|\n| b | drop it |"}, "indigo", ["```\n| a |\n|---|\n| b | drop it |"]),
        ("mcp__db__login", {"password": "correct horse"}, "grey", ["password: ***"]),
        ("Bash", {"command": ["not", "text"]}, "orange", ["- not"]),
    ],
)
def test_permission_cards(request_card, name, arguments, colour, shown):
    card = request_card(name, **arguments)
    assert card["card"]["header"]["template"] == colour
    assert [part for part in shown if part not in card.text] == []
    assert "未完整显示" not in card.text
    assert not tagged(card, "button")


def test_an_edit_shows_hunks_with_a_little_context(request_card):
    old = "\n".join(f"line {n}" for n in range(1520))
    card = request_card("Edit", file_path="/a", old_string=old, new_string=old.replace("line 700\n", "new\n"))
    assert (
        "增加 1 行，删除 1 行\n```diff\n@@\n line 697\n line 698\n line 699\n-line 700\n+new\n line 701\n" in card.text
    )
    assert card.text.count("line ") == 7


def test_long_content_is_folded_and_a_command_never(request_card):
    lines = "\n\n".join(f"step {n}" for n in range(40))
    (panel,) = tagged(request_card("Write", file_path="/a", content=lines), "collapsible_panel")
    assert panel["header"]["title"]["content"] == "内容（79 行）"
    (panel,) = tagged(request_card("ExitPlanMode", plan=lines), "collapsible_panel")
    assert panel["elements"][0]["content"].startswith("\nstep 8\n")
    assert tagged(request_card("Bash", command=lines), "collapsible_panel") == []


def test_a_request_says_what_claude_said_just_before(plan):
    entries = [user("go"), assistant("Looking."), result(), assistant("SQLite 会锁表"), assistant(tool("Bash"))]
    notice = plan(*entries, name="PermissionRequest", tool_name="Bash", tool_input={"command": "ls"}).notice
    assert notice.blocks[0].text == "Claude：SQLite 会锁表"


@pytest.mark.parametrize("content", ["x" * 21_000, "x" * 2_000_000, "ghp_" + SECRET * 2000 + " tail"], ids=len)
def test_a_request_that_does_not_fit_says_so(request_card, content):
    assert "未完整显示" in request_card("Write", file_path="/a", content=content).text


# --- Delivery


def test_the_signature_matches_feishus_example(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1599360473.5)
    body = cn.signed({}, cn.Destination("", "demo"))
    assert body == {"timestamp": "1599360473", "sign": "l1N0gAcBjdwBvGm1xMjOF0XSyaLRpR7tuO5dHfhAYc8="}


def test_the_log_is_bounded_and_one_line_a_message(home):
    for _ in range(1500):
        cn.log(f"a\nb ghp_{SECRET} " + "x" * 5000)
    assert sum(path.stat().st_size for path in cn.HOME.glob("*.log*")) < 2 * cn.MAX_LOG_BYTES + 2000
    assert all("a b ghp_*** x" in line for line in cn.LOG_FILE.read_text(encoding="utf-8").splitlines())


@pytest.mark.parametrize(
    ("element", "code"),
    [
        ({"tag": "note"}, "200861"),
        ({"tag": "hr", "color": "red"}, "200621"),
        ({"tag": "markdown", "content": "![a](b.png)"}, "200570"),
        ({"tag": "markdown", "content": TABLE * 4}, "11310"),
        ({"tag": "markdown", "content": "[a](b.py)"}, "230001"),
        ({"tag": "markdown", "content": "<at id=all></at>"}, "11235"),
        ({"tag": "markdown", "content": "x" * 20_000}, "9499"),
    ],
)
def test_the_stand_in_feishu_is_strict(feishu, element, code):
    message = Message(cn.render(cn.Notice("en", "red", "Claude", "", "", [])))
    message.elements.append(element)
    with pytest.raises(Refusal, match=code):
        feishu.judge(cn.encode(message))
