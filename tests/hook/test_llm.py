"""The three LLM modes, against a stand-in provider."""

import json

import pytest

from fake_feishu import tagged
from stand_in import StandIn, until
from transcripts import assistant, thinking

LONG = "I rewrote the importer.\n\nShould I deploy it?"
ZH = "将消息压缩成简短口语化的中文，去除所有Markdown格式。保留核心信息，最多100字。只输出压缩结果。"
EN = (
    "Compress the message into concise conversational English. Remove all Markdown formatting. "
    "Keep core info only, max 50 words. Output only the result."
)


def chat(content):
    return 200, {"choices": [{"message": {"content": content, "reasoning_content": "hidden"}}]}


class Provider(StandIn):
    def __init__(self):
        super().__init__()
        self.calls, self.script = [], []

    def respond(self, handler, body):
        self.calls.append((handler.path, handler.headers, json.loads(body or "{}")))
        if self.script:
            step = self.script.pop(0)
            return handler.drip() if step == "drip" else handler.reply(*step)
        if handler.path.endswith("/messages"):
            blocks = [{"type": "thinking", "thinking": "hidden"}, {"type": "text", "text": "Short."}]
            return handler.reply(200, {"content": blocks})
        return handler.reply(*chat("<think>hidden</think>Short."))


@pytest.fixture
def provider():
    with Provider() as server:
        yield server


@pytest.fixture
def use(box, provider):
    def write(mode="smart", path="/v1", **compress):
        compress = {"base_url": provider.origin + path, "model": "as-typed", "api_key": "$GAAP_API_KEY", **compress}
        (box.project / ".claude").mkdir()
        (box.project / ".claude/gaap.json").write_text(json.dumps({"llm_mode": mode, "compress": compress}))

    box.configure(GAAP_API_KEY="the-key")
    return write


@pytest.mark.parametrize(
    ("mode", "answer", "seconds", "cards", "calls"),
    [
        ("none", LONG, 5, 1, 0),
        ("none", "Done.", 5, 0, 0),
        ("smart", LONG, 5, 1, 1),
        ("Smart", LONG, 5, 1, 1),
        ("smart", "Done.", 5, 0, 0),
        ("smart", "Done.", 100, 1, 0),
        ("compress_all", "Done.", 5, 1, 1),
        ("sometimes", LONG, 5, 1, 0),
    ],
)
def test_modes(box, feishu, provider, use, mode, answer, seconds, cards, calls):
    use(mode)
    box.fire(box.turn(answer, seconds))
    assert len(feishu.messages) == cards
    assert len(provider.calls) == calls


def test_a_failure_is_never_compressed(box, feishu, provider, use):
    use("compress_all")
    box.fire(box.event("StopFailure", error="server_error"))
    assert len(feishu.messages) == 1
    assert provider.calls == []


def test_the_provider_gets_no_thinking_and_no_request(box, feishu, provider, use):
    use("compress_all")
    box.fire(box.turn(LONG, before=[assistant(thinking("Private musings."))]))
    box.ask(box.request(command="make"))
    feishu.wait(2)
    assert len(provider.calls) == 1
    assert "musings" not in str(provider.calls)


def test_anthropics_protocol_and_the_compressed_card(box, feishu, provider, use):
    use(path="/anthropic")
    box.fire(box.turn(f"DB_PASSWORD=hunter2\n\n{LONG}"))
    ((path, headers, body),) = provider.calls
    assert path == "/anthropic/v1/messages"
    assert headers["x-api-key"] == "the-key"
    assert headers["anthropic-version"] == "2023-06-01"
    masked = f"DB_PASSWORD=***\n\n{LONG}"
    message = {"role": "user", "content": f"<message>\n{masked}\n</message>"}
    assert body == {"model": "as-typed", "max_tokens": 1024, "system": ZH, "messages": [message]}
    (card,) = feishu.messages
    (panel,) = tagged(card, "collapsible_panel")
    assert card.text.startswith("**摘要**\nShort.\n完整答复\n")
    assert panel["expanded"] is False
    assert panel["elements"][0]["content"] == masked


@pytest.mark.parametrize(("key", "header"), [("$GAAP_API_KEY", "Bearer the-key"), (None, None)])
def test_openais_protocol_with_and_without_a_key(box, feishu, provider, use, key, header):
    use(api_key=key, lang="en")
    box.fire(box.turn(LONG))
    ((path, headers, body),) = provider.calls
    assert path == "/v1/chat/completions"
    assert headers["Authorization"] == header
    assert body["messages"] == [
        {"role": "system", "content": EN},
        {"role": "user", "content": f"<message>\n{LONG}\n</message>"},
    ]
    assert body["reasoning_effort"] == "none"
    assert feishu.messages[0].elements[1]["content"] == "Short."


def test_the_other_length_field_is_tried(box, feishu, provider, use):
    use()
    provider.script = [(400, {"error": {"message": "Unsupported parameter: max_tokens"}})]
    box.fire(box.turn(LONG))
    assert provider.calls[1][2]["max_completion_tokens"] == 1024
    assert "Short." in feishu.messages[0].text


@pytest.mark.parametrize(
    "failure",
    [
        (401, {"error": {"message": "bad key the-key"}}),
        (200, {"code": 500, "msg": "404 NOT_FOUND"}),
        (200, b"not json"),
        (307, b"", {"Location": "/elsewhere"}),
        (302, b"", {"Location": "/elsewhere"}),
        chat(None),
        chat("可以部署，" * 30),
        chat("<think>never closed"),
        "drip",
    ],
)
def test_on_any_failure_the_original_goes(box, feishu, provider, use, failure):
    use()
    if failure == "drip":
        box.tune(LLM_SECONDS=0.5)
    provider.script = [failure]
    box.fire(box.turn(LONG))
    assert feishu.messages[0].elements[0]["content"] == LONG
    assert len(provider.calls) == 1
    assert "no summary" in box.log
    assert "the-key" not in box.log


@pytest.mark.parametrize("fault", ["no key", "no server"])
def test_without_a_key_or_a_server_the_original_goes(box, feishu, provider, use, fault):
    with Provider() as closed:
        pass
    use(**({"api_key": "$UNSET"} if fault == "no key" else {"base_url": closed.origin}))
    box.fire(box.turn(LONG))
    assert feishu.messages[0].elements[0]["content"] == LONG
    assert provider.calls == []
    assert "BROKEN LLM" in box.cli("doctor").stdout


def test_a_slow_llm_holds_up_no_other_session(box, feishu, provider, use):
    use()
    box.tune(LLM_SECONDS=100)
    provider.script = ["drip"]
    box.fire(box.turn(LONG), wait=False)
    until(lambda: provider.calls)
    box.fire(box.event("StopFailure", error="another session", session_id="other"), wait=False)
    assert "another session" in feishu.wait().text


def test_a_summary_is_masked_too(box, feishu, provider, use):
    use()
    provider.script = [chat("Use ghp_" + "Zq8x" * 9)]
    box.fire(box.turn(LONG))
    assert "Use ghp_***\n" in feishu.wait().text
