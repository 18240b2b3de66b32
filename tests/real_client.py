"""The real Claude Code client, offline: a scripted model, a dummy key and a tmux server of its own."""

import contextlib
import json
import os
import shutil
import subprocess
import time

import isolation
from sandbox import REPOSITORY
from stand_in import StandIn, until
from transcripts import text, tool

DUMMY_KEY = "dummy-key-for-the-scripted-model"
DIALOG = "Do you want to proceed?"


def bash(command):
    return [tool("Bash", command=command, description="Run it")]


def leave_at(terminal, words):
    terminal.wait_for(words)
    terminal.walk_away()


def stream(blocks):
    """A Messages API reply, as server-sent events."""
    usage = {"input_tokens": 100, "output_tokens": 10}
    message = {"id": f"msg_{os.urandom(12).hex()}", "type": "message", "role": "assistant", "model": "claude-opus-5-6"}
    yield {"type": "message_start", "message": {**message, "content": [], "usage": usage}}
    for index, block in enumerate(blocks):
        if block["type"] == "tool_use":
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            empty = {field: "" for field in block if field != "type"}
            deltas = [{"type": f"{field}_delta", field: block[field]} for field in empty]
        yield {"type": "content_block_start", "index": index, "content_block": {**block, **empty}}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    reason = "tool_use" if blocks[-1]["type"] == "tool_use" else "end_turn"
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    yield {"type": "message_stop"}


class Model(StandIn):
    """A step of a script is text, a list of blocks, an HTTP status, or a function from the request to one of those."""

    def __init__(self):
        super().__init__()
        self.script, self.subagent_script, self.requests, self.arrivals = [], [], [], []
        self.headers = {}  # of each answer
        self.aside = '{"title": "Scripted title"}'  # the answer to requests that are no turn

    def respond(self, handler, raw):
        body = json.loads(raw or "{}")
        step = self.aside if handler.path.split("?")[0] == "/v1/messages" else 404
        if step != 404 and body.get("tools"):
            self.arrivals.append(time.perf_counter())
            self.requests.append(body)
            script = self.subagent_script if "SUBTASK" in json.dumps(body["messages"][0]) else self.script
            step = script.pop(0) if script else "Done."
            step = step(raw.decode()) if callable(step) else step
        if isinstance(step, dict):  # the headers of a usage limit
            return handler.reply(429, {"type": "error", "error": {"type": "rate_limit_error", "message": "-"}}, step)
        if isinstance(step, int):
            error = {"type": "error", "error": {"type": "api_error", "message": f"scripted {step}"}}
            return handler.reply(step, error, {"x-should-retry": "false"})
        events = stream([text(step)] if isinstance(step, str) else step)
        payload = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        return handler.reply(200, payload.encode(), {"Content-Type": "text/event-stream", **self.headers})

    def was_told(self, words):
        return any(words in json.dumps(body["messages"], ensure_ascii=False) for body in self.requests)


class Terminal:
    def __init__(self, client, arguments):
        self._box, self._socket = client.box, f"tmux-{len(client.terminals)}"
        env = [f"{name}={value}" for name, value in client.env.items()]
        command = ["env", "-i", *env, client.binary, *arguments]
        self.pid, self.device = self.tmux(
            "new-session", "-dP", "-F#{pane_pid} #{pane_tty}", "-x140", "-y60", *command
        ).split()

    def tmux(self, *arguments):
        command = ["tmux", "-u", "-f", os.devnull, "-S", f"../{self._socket}", *arguments]
        return subprocess.run(command, env=self._box.env, cwd=self._box.project, capture_output=True, text=True).stdout

    def press(self, key):
        self.tmux("send-keys", key)

    def type(self, line):
        self.tmux("send-keys", "-l", "--", line)
        time.sleep(0.4)  # an Enter in the same burst would count as pasted text
        self.press("Enter")

    def screen(self):
        return self.tmux("capture-pane", "-p")

    def wait_for(self, words):
        try:
            until(lambda: words in self.screen(), 60)
        except TimeoutError:
            raise TimeoutError(f"{words!r} never appeared on:\n{self.screen()}") from None
        time.sleep(0.7)  # a dialog that has only just appeared drops keys

    def walk_away(self):
        """As if the last key had been pressed two minutes ago."""
        os.utime(self.device, (time.time() - 120, time.time()))

    def close(self):
        self.tmux("kill-server")
        state = ["ps", "-o", "stat=", "-p", self.pid]
        until(lambda: subprocess.run(state, capture_output=True).stdout[:1] in (b"", b"Z"))


class Client:
    def __init__(self, box, variable="TEST_CLAUDE_BIN"):
        binary = os.environ.get(variable, "")
        if not (os.path.isfile(binary) and shutil.which("tmux")):
            isolation.missing(f"needs tmux, and a Claude Code client's path in {variable}")
        box.use_client(binary)
        self.box, self.binary, self.model, self.terminals = box, binary, Model(), []
        accepted = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": [DUMMY_KEY[-20:]], "rejected": []},
            "projects": {str(box.project): {"hasTrustDialogAccepted": True}},
        }
        (box.home / ".claude.json").write_text(json.dumps(accepted))
        self.env = {
            **box.env,
            **dict.fromkeys(["TMPDIR", "CLAUDE_CODE_TMPDIR", "XDG_RUNTIME_DIR"], str(box.root)),
            "TERM": "xterm-256color",
            "ANTHROPIC_API_KEY": DUMMY_KEY,
            "ANTHROPIC_BASE_URL": self.model.origin,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }

    def headless(self, *script, options=(), env=()):
        assert isolation.is_isolated()
        self.model.script += script
        command = [self.binary, "-p", "go", *options]
        return self.box.start(command, {**self.env, **dict(env)}, stdin=subprocess.DEVNULL, text=True)

    def run(self, *arguments):
        assert isolation.is_isolated()
        return self.box.run([self.binary, *arguments], self.env)

    def open(self, *arguments):
        assert isolation.is_isolated()
        self.terminals.append(terminal := Terminal(self, arguments))
        terminal.wait_for("❯")
        return terminal

    def interactive(self, *script, mode="default"):
        self.model.script += script
        terminal = self.open("--permission-mode", mode)
        terminal.type("go")
        return terminal

    def allow(self, *tools, **settings):
        self.box.settings.write_text(json.dumps({"permissions": {"allow": tools}, **settings}))

    def last_request(self):
        return json.dumps(self.model.requests[-1]["messages"], ensure_ascii=False)

    def close(self):
        print(self.box.log, *(terminal.screen() for terminal in self.terminals))  # shown if the test failed
        for terminal in self.terminals:
            terminal.close()
        self.model.__exit__()


@contextlib.contextmanager
def chat_client(box, app, variable="TEST_CLAUDE_BIN"):
    """After `./install.sh --app`, with default settings."""
    client = Client(box, variable)
    addresses = {"FEISHU_BASE_URL": app.origin, "FEISHU_ACCOUNTS_URL": app.origin}
    setup = box.start([REPOSITORY / "install.sh", "--app"], addresses)
    app.click(app.wait(), "点一下，完成设置")
    assert setup.wait(30) == 0
    app.messages.clear()
    try:
        yield client
    finally:
        print(*(message.text for message in app.messages), sep="\n---\n")
        client.close()
    assert app.refusals == []
    assert "met an error" not in box.log
