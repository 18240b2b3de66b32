"""Seeded random inputs, and files as people really save them. TEST_SEED picks other inputs."""

import contextlib
import io
import json
import os
import random
import time
from types import SimpleNamespace

import pytest

import callback_server as server
import claude_notify as cn
import fake_link
from claude_notify_bot.cards.request import RequestCard
from claude_notify_bot.chat import clicked
from claude_notify_bot.feishu.messages import read_message
from claude_notify_bot.feishu.wire import (
    PAYLOAD,
    PayloadJoiner,
    WebSocketReader,
    ack_frame,
    bytes_in,
    decode_fields,
    encode_fields,
    frame_headers,
    websocket_frame,
)
from events import hook_event
from fake_app import OWNER
from fake_feishu import Message
from transcripts import append, assistant, result, text, thinking, tool, user

PIECES = [
    *"`|-*_[]()<>!&#\\\"'~:= \n\n\t\r\0\x1b\u202e\u2028\ud800😀字？",
    *[
        "```",
        "```py\n",
        "\n```\n",
        "~~~",
        "    ",
        "\n\n",
        "> ",
        "1. ",
        "word",
        "a@b.co",
        "&lt;",
        "<at id=all>",
        "<font>",
    ],
    *[
        "![a](b.png)",
        "](",
        "[a]: b",
        "https://a.example/",
        "ftp://a",
        "| a | b |\n|---|---|\n",
        "TOKEN=",
        "$(",
        '{"tag":',
    ],
]
VALUES = [None, True, 0, -1, 1e308, 10**30, "", "x", "\0", "../..", [], [None], [{}], {}, {"type": []}, "\ud800"]


@pytest.fixture
def rng():
    return random.Random(os.environ.get("TEST_SEED", "1"))


def any_text(rng):
    return "".join(rng.choices(PIECES, k=rng.choice([1, 5, 20, 100]))) * rng.choice([1] * 20 + [300])


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(data) + 1)
        data[start : start + rng.choice([0, 1, 1, 9, 9999])] = rng.randbytes(rng.choice([0, 1, 1, 4]))
    return bytes(data)


def mistyped(rng, value):
    """The same JSON, with some values of the wrong kind."""
    if rng.random() < 0.08:
        return rng.choice(VALUES)
    if isinstance(value, dict):
        return {key: mistyped(rng, item) for key, item in value.items() if rng.random() > 0.03}
    return [mistyped(rng, item) for item in value] if isinstance(value, list) else value


def events(words, folder):
    common = {"session_id": "s", "prompt_id": "p", "cwd": str(folder), "transcript_path": str(folder / "t.jsonl")}
    options = [{"label": words(), "description": words(), "preview": words()}, {"label": words()}]
    rule = {"type": "addRules", "behavior": "allow", "destination": "session", "rules": [{"ruleContent": words()}]}
    inputs = {
        "Bash": {"command": words(), "description": words()},
        "Edit": {"file_path": words(), "old_string": words(), "new_string": words()},
        "ExitPlanMode": {"plan": words()},
        "AskUserQuestion": {"questions": [{"question": words(), "options": options, "multiSelect": True}]},
        words(): {words(): [words()]},
    }
    request = {"hook_event_name": "PermissionRequest", "permission_suggestions": [rule], "agent_id": "a"}
    tasks = [{"type": "shell", "description": words()}]
    kinds = [
        {"hook_event_name": "Stop", "last_assistant_message": words() + "\n\nOK?", "background_tasks": tasks},
        {"hook_event_name": "StopFailure", "error": words()},
        {"hook_event_name": "Notification", "notification_type": "elicitation_dialog", "message": words()},
        *({**request, "tool_name": name, "tool_input": arguments} for name, arguments in inputs.items()),
    ]
    return [{**common, **fields} for fields in kinds]


def turn(words):
    entries = [user(words(), promptId="p"), assistant(thinking(words()), words(), tool("Bash", "c", command="ls"))]
    return [*entries, result("c"), {"type": "ai-title", "aiTitle": words()}]


def write_lines(path, entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))


def notices(raw_event):
    """Every form that an event's card can take."""
    event = hook_event(raw_event)
    if notice := cn.plan_event(event).notice:
        yield notice
    if event.name == "PermissionRequest":
        cn.RequestWatch(event)
        yield server.with_links(event, "http://127.0.0.1:1", "t")
        request = SimpleNamespace(
            event=event, verdict=server.Verdict("en", server.offered_actions(event), ""), token="t"
        )
        server.request_page(request, server.Action.ALLOW, {})
        card = RequestCard(event, "t")
        card.start_over(reveal=True)
        for page in range(60):
            card.turn_to(page)
            yield card.notice()
            if card.can_be_approved():
                break
        assert card.can_be_approved()
        yield card.closed("was_expired", "grey", ["-"])


def test_any_text_gives_a_card_that_feishu_accepts(rng, home, tmp_path, feishu, app):
    feishu.limits_rate = False
    for _ in range(40):
        write_lines(tmp_path / "t.jsonl", turn(lambda: any_text(rng)))
        for event in events(lambda: any_text(rng), tmp_path):
            for notice in notices(json.dumps(event).encode()):
                body = cn.render(notice)
                assert "card" in body
                _, path, payload = cn.app_request(body, cn.Destination("", owner=OWNER), "u")
                app.accept("POST", path, cn.encode(payload))
                if notice.buttons or not (notice.controls or notice.awaited):
                    feishu.judge(cn.encode(body))
                    feishu.judge(cn.encode(cn.render(notice._replace(as_text=True))))


def test_the_backwards_reader_agrees_with_a_forward_one_at_every_block_size(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(cn, "HEAD_BYTES", 3)
    monkeypatch.setattr(cn, "MAX_LINE_BYTES", 20)
    for _ in range(150):
        data = "".join(rng.choices(["a", "b", "字", "\n", "\r\n", "aaaaaaaaa"], k=rng.randint(1, 25))).encode()
        (tmp_path / "t").write_bytes(data)
        lines = [line for line in data.split(b"\n")[::-1] if len(line) <= 20]
        for size in range(1, len(data) + 2):
            monkeypatch.setattr(cn, "BLOCK_BYTES", size)
            assert list(cn.lines_backwards(tmp_path / "t")) == lines
            chosen = cn.lines_backwards(tmp_path / "t", wanted=lambda head: b"b" in head)
            assert list(chosen) == [line for line in lines if b"b" in line[:3]]


def test_a_turn_of_any_length_keeps_its_last_words_and_first_thoughts(rng, tmp_path):
    for count in (1, 15, 60, 400, 3000):
        kinds = [text, thinking, lambda words: tool("Write", content=words), lambda words: tool("X", text=words)]
        blocks = [rng.choice(kinds)(f"{n} " + "x" * rng.randrange(1, 2000)) for n in range(count)] + [text("End.")]
        entries = [user("old", promptId="o"), assistant(thinking("old")), user("go", 99, promptId="p")]
        path = append(tmp_path / f"{count}", *entries, *map(assistant, blocks), user("next", promptId="n"))
        append(path, assistant(thinking("later"), "later"))
        found = cn.read_turn(path, "p", "End.", time.time())
        said, thought = ("\n\n".join(b[kind] for b in blocks if b["type"] == kind) for kind in ("text", "thinking"))
        assert found.text[-40_000:] == said[-40_000:]
        assert found.thinking[:40_000] == thought[:40_000]
        assert len(found.text) < 110_000
        assert len(found.thinking) < 600_000
        assert found.ended - found.began > 98


def test_frames_survive_any_split(rng):
    for _ in range(200):
        sizes = rng.choices([0, 1, 125, 126, 127, 300, 65535, 65536], [9] * 6 + [1, 1], k=3)
        messages, stream = list(map(rng.randbytes, sizes)), b""
        for message in messages:
            cuts = [0, *sorted(rng.choices(range(len(message) + 1), k=rng.randrange(3))), len(message)]
            for n, (start, end) in enumerate(zip(cuts, cuts[1:])):
                stream += fake_link.websocket(message[start:end], 0 if n else 2, n == len(cuts) - 2)
                stream += fake_link.websocket(b"ping", 9) * rng.randrange(2)
            sent = io.BytesIO(websocket_frame(2, message, rng.randbytes(4)))
            assert fake_link.read_websocket(sent.read) == (2, message)
            assert sent.read() == b""
        reader, source, received = WebSocketReader(), io.BytesIO(stream), []
        while data := source.read(rng.choice([1, 1, 2, 7, 500])):
            received += reader.feed(data)
        assert [payload for opcode, payload in received if (opcode, payload) != (9, b"ping")] == messages


def test_payloads_survive_any_order_of_parts(rng):
    for _ in range(200):
        payloads = {name: [rng.randbytes(rng.randrange(200)) for _ in range(rng.randint(1, 6))] for name in "abc"}
        frames = [
            fake_link.frame({"message_id": name, "sum": str(len(parts)), "seq": str(n)}, part, 1, rng.getrandbits(64))
            for name, parts in payloads.items()
            for n, part in enumerate(parts)
        ]
        joiner, joined = PayloadJoiner(), []
        for data in rng.sample(frames, len(frames)):
            frame = decode_fields(data)
            assert encode_fields(frame) == data
            joined.append(joiner.add(frame_headers(frame), bytes_in(frame, PAYLOAD)[0], 0))
        assert sorted(each for each in joined if each is not None) == sorted(map(b"".join, payloads.values()))


def refusals_among(attempts):
    """How many raise our own error. Any other fails the test."""
    refused = 0
    for attempt in attempts:
        try:
            attempt()
        except cn.Problem:
            refused += 1
    return refused


def test_damaged_frames_raise_only_our_own_error(rng):
    def read():
        for _, payload in WebSocketReader().feed(damaged(rng, stream)):
            fields = decode_fields(payload)
            PayloadJoiner().add(frame_headers(fields), b"", 0)
            ack_frame(fields, 200, None, 0)

    stream = fake_link.websocket(fake_link.frame({"type": "event", "sum": "2", "seq": "1"}, b"{}")) * 2
    assert 500 < refusals_among([read] * 5000) < 4500


def test_damaged_events_and_transcripts_raise_only_our_own_error(rng, home, tmp_path):
    def handle():
        write_lines(tmp_path / "t.jsonl", [mistyped(rng, entry) for entry in turn(lambda: "a")])
        raw = json.dumps(mistyped(rng, rng.choice(events(lambda: "a", tmp_path)))).encode()
        for notice in notices(damaged(rng, raw) if rng.random() < 0.2 else raw):
            cn.render(notice)

    assert 100 < refusals_among([handle] * 2000) < 1000


def test_damaged_chat_events_are_read_without_an_error(rng):
    lines = [[{"tag": tag, "text": "a", "href": "b", "language": "c"} for tag in ("text", "a", "code_block", "at")]]
    action = {"value": {"id": "t", "action": "allow"}, "name": "allow_t", "form_value": {"q0": ["1"], "reason": "r"}}
    read = set()
    for _ in range(2000):
        message = {"message_type": "post", "content": json.dumps(mistyped(rng, {"content": lines}))}
        message = cn.mapping(mistyped(rng, {**message, "mentions": [{"key": "@_user_1"}]}))
        read.add(read_message(message).text)
        server.chosen_answers([{"options": [{}]}], clicked(cn.mapping(mistyped(rng, action)))[1])
    assert "" in read and len(read) > 10


ENV = '# 飞书\nFEISHU_WEBHOOK_URL=https://a.example/hook\nexport NOTIFY_LANG="en"\nNOTIFY_DELAY=5m\nGAAP_API_KEY=k\n'
GAAP = '{\n  // 压缩\n  "llm_mode": "smart",\n  "compress": {"base_url": "https://api.deepseek.com", "lang": "en"}\n}\n'


def test_damaged_settings_give_a_message_or_a_value(rng, home):
    complaints = 0
    for _ in range(1500):
        (cn.HOME / ".env").write_bytes(damaged(rng, (ENV + "FEISHU_APP_ID=cli_a\nFEISHU_OWNER_ID=ou_a").encode()))
        gaap = json.dumps(mistyped(rng, json.loads(GAAP.replace("// 压缩", "")))).encode()
        (home / ".claude/gaap.json").write_bytes(rng.choice([gaap, damaged(rng, GAAP.encode())]))
        settings = cn.Settings(home)
        complaints += len(settings.problems) > 1
        assert settings["NOTIFY_LANG"] in ("zh", "en")
    assert complaints > 100


# --- Files as people save them

SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "no final newline": lambda text: text.rstrip().encode(),
    "trailing spaces and blank lines": lambda text: text.replace("\n", " \t\n\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE": lambda text: text.encode("utf-16-be"),
    "GBK": lambda text: text.encode("gbk"),
}


def read_env(home, data):
    (cn.HOME / ".env").write_bytes(data)
    settings = cn.Settings(home)
    return (settings.destination, settings["NOTIFY_LANG"], settings["NOTIFY_DELAY"]), " ".join(settings.problems)


def read_gaap(home, data):
    (cn.HOME / ".env").write_text("GAAP_API_KEY=k")
    (home / ".claude/gaap.json").write_bytes(data)
    return cn.Settings(home).llm, " ".join(cn.Settings(home).problems)


def read_claude_settings(home, data):
    cn.CLAUDE_SETTINGS.write_bytes(data)
    with contextlib.suppress(cn.Problem):
        cn.register({"Stop": {"command": cn.SCRIPT}})
        return json.loads(cn.CLAUDE_SETTINGS.read_bytes()), ""
    with pytest.raises(cn.Problem) as refusal:
        cn.register({})
    assert cn.CLAUDE_SETTINGS.read_bytes() == data
    return None, str(refusal.value)


def read_transcript(home, data):
    (home / "t.jsonl").write_bytes(data)
    event = {"transcript_path": str(home / "t.jsonl"), "cwd": str(home), "last_assistant_message": "好吗？"}
    plan = cn.plan_event(hook_event(event))
    return Message(cn.render(plan.notice)).text, ""


TURN = [user("开始", 9), assistant(thinking("想想"), "先看看"), assistant("好吗？"), {"type": "last-prompt"}]
FILES = {
    read_env: ENV,
    read_gaap: GAAP,
    read_claude_settings: '{\n  "env": {"NAME": "小明"}\n}\n',
    read_transcript: "".join(cn.encode(entry).decode() + "\n" for entry in TURN),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("read", FILES)
def test_a_file_as_people_save_it_gives_the_same_result_or_names_the_cause(home, read, how):
    if read is read_transcript and how in ("CR", "UTF-16", "UTF-16 BE", "GBK"):  # only Claude Code writes one
        assert "好吗？" in read(home, SAVED[how](FILES[read]))[0]
        return
    clean, (value, message) = read(home, FILES[read].encode()), read(home, SAVED[how](FILES[read]))
    assert clean[1] == ""
    if "UTF-16" in how or (how == "GBK" and read is not read_env):
        assert "not UTF-8" in message
    else:
        assert (value, message) == clean


# --- Limits


def test_an_oversized_transcript_line_is_passed_over(tmp_path):
    huge = assistant("x" * cn.MAX_LINE_BYTES)
    path = append(tmp_path / "t", user("go", promptId="p"), assistant("One."), huge, assistant("Two."))
    assert cn.read_turn(path, "p", "Two.", time.time()).text == "One.\n\nTwo."


def test_an_oversized_response_is_not_read(feishu):
    feishu.script = [(200, {"code": 0, "padding": "x" * cn.MAX_RESPONSE_BYTES})]
    assert cn.fetch(feishu.url, {}, 10, cn.NetworkSettings()).body == {}
