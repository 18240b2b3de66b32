"""The way into a closed conversation: a `claude -p` of our own."""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import subprocess
import sys
import time
from collections import deque
from typing import Protocol

import claude_notify as core
from callback_server import claude_program, run_logged, start_thread
from claude_notify import Json, mapping, string
from claude_notify_bot.claude.channel import LOST, ON_A_PHONE, Channel, OnAnswer, listed_commands
from claude_notify_bot.claude.launch import Launch
from claude_notify_bot.claude.system import ProcessTree
from claude_notify_bot.claude.usage import Usage
from claude_notify_bot.wording import say

RUN_IDLE_SECONDS = 600
START_SECONDS = 120


DRAIN = "import os\nwhile os.read(0, 65536): pass"
STREAMS = ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose", "--replay-user-messages"]


class Listener(Protocol):
    """The session that a run belongs to."""

    def note_turn(self, channel: Channel, *, is_running: bool) -> None: ...

    def note_result(self, run: Channel, result: Json) -> None: ...

    def note_mode(self, channel: Channel, mode: str, when: float) -> None: ...

    def note_remark(self, line: str) -> None: ...

    def note_usage(self, usage: Usage) -> None: ...

    def note_gone(self, channel: Channel) -> None: ...


class Run(Channel):
    """A `claude -p` that stays to take further prompts."""

    def __init__(self, launch: Launch, session_id: str, arguments: list[str], listener: Listener, lang: str) -> None:
        environment = launch.environment or {}
        arguments = [*arguments, *(launch.options or []), *STREAMS]
        self.tree = ProcessTree(
            [*claude_program(launch.command, environment), "-p", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=launch.folder,
            env={**environment, "PWD": launch.folder, core.REPLY_VARIABLE: session_id},
            umask=launch.umask,
        )
        self.process = self.tree.process
        super().__init__()
        self.steers = self.is_at_first_prompt = True
        self._listener, self._lang = listener, lang
        self.has_tasks = False  # in the background
        self._has_prompt = False  # whether the current turn's prompt is known
        self._idle_since: float | None = time.monotonic()
        self._commands: dict[str, bool] = {}
        self._prompts: list[str] = []  # the ids of those that have not entered yet
        self._complaints: deque[bytes] = deque(maxlen=20)  # its last lines that were no JSON
        self._results: queue.SimpleQueue[Json] = queue.SimpleQueue()
        start_thread(self._read)

    def _write(self, message: Json) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError, ValueError):  # the reader sees that it has ended
            self.process.stdin.write(core.encode(message) + b"\n")
            self.process.stdin.flush()

    def _write_order(self, order_id: str, order: Json) -> None:
        if "prompt" in order:
            self._prompts.append(order_id)
            self._write({"type": "user", "uuid": order_id, "message": {"role": "user", "content": order["prompt"]}})
        else:
            self._write({"type": "control_request", "request_id": order_id, "request": order})

    def _answer(self, message: Json) -> None:
        """A request without an answer would hold the turn for ever. Nobody could fill a form in."""
        request = mapping(message.get("request"))
        response: Json = {"subtype": "error", "error": "This run has no terminal."}
        if request.get("subtype") == "hook_callback":
            context = {"hookEventName": "UserPromptSubmit", "additionalContext": ON_A_PHONE}
            response = {"subtype": "success", "response": {"hookSpecificOutput": context}}
        elif request.get("subtype") == "elicitation":
            response = {"subtype": "success", "response": {"action": "decline"}}
            asker, question = (
                core.short_line(string(request.get(name)), 100) for name in ("mcp_server_name", "message")
            )
            self._listener.note_remark(say(self._lang, "form_declined", asker, question))
        response["request_id"] = message.get("request_id")
        self._unwritten.put(functools.partial(self._write, {"type": "control_response", "response": response}))

    def _note_prompt(self, order_id: object, answer: Json) -> None:
        if order_id in self._prompts:
            self._prompts.remove(str(order_id))
            if "result" in answer:
                self._note_turn()
                self._has_prompt = True
            self.note_answer(str(order_id), answer)
            self.is_at_first_prompt = False

    def _note_turn(self) -> None:
        self._idle_since = None
        self._listener.note_turn(self, is_running=True)

    def _note_result(self, result: Json) -> None:
        self._has_prompt, self._idle_since = False, time.monotonic()
        self._results.put(result)  # first, since the listener may start the next command
        self._listener.note_result(self, result)

    def _take_system_message(self, message: Json) -> None:
        if message.get("subtype") == "init":
            self._note_turn()
            if self._prompts and not self._has_prompt and not self.has_tasks:  # an older client names none
                self._note_prompt(self._prompts[0], {"result": {}})
        elif message.get("subtype") == "background_tasks_changed":
            self.has_tasks = bool(message.get("tasks"))
        if mode := string(message.get("permissionMode")):
            self._listener.note_mode(self, mode, time.time())

    def _take(self, message: Json) -> None:
        kind, response = message.get("type"), mapping(message.get("response"))
        if kind == "control_response" and response.get("subtype") == "success":
            self.note_answer(string(response.get("request_id")), {"result": response.get("response")})
        elif kind == "control_response":
            self.note_answer(string(response.get("request_id")), {"error": response.get("error")})
        elif kind == "control_request":
            self._answer(message)
        elif kind == "command_lifecycle" and message.get("state") == "cancelled":
            self._note_prompt(message.get("command_uuid"), {"was_cancelled": True})
        elif message.get("isReplay") or (kind == "command_lifecycle" and message.get("state") == "started"):
            self._note_prompt(message.get("command_uuid") or message.get("uuid"), {"result": {}})
        elif kind == "result":
            self._listener.note_usage(Usage.of_run(message))
            self._note_result(message)
        elif kind == "rate_limit_event":
            self._listener.note_usage(Usage.of_run(message))
        elif kind == "system":
            self._take_system_message(message)

    def _read(self) -> None:
        assert self.process.stdout
        with self.process.stdout as output:
            while line := output.readline(core.MAX_LINE_BYTES):
                if message := core.parse_object(line):
                    run_logged(functools.partial(self._take, message))
                else:
                    self._complaints.append(line[-core.MAX_BODY_BYTES :])
        self.close()
        complaints = b"".join(self._complaints).decode("utf-8", "replace").strip()
        result = {"is_error": True, "result": complaints, "exit_code": self.process.wait()}
        self._note_result(result)
        self._listener.note_gone(self)
        self.note_end({**LOST, "exit": result})

    def await_start(self) -> Json:
        """Until it listens, it would take a /stop before the prompt that was written first."""
        hooks = {"UserPromptSubmit": [{"hookCallbackIds": ["context"]}]}
        answer = self.ask({"subtype": "initialize", "hooks": hooks}, START_SECONDS)
        self._commands = listed_commands(mapping(answer.get("result")).get("commands"))
        return answer

    def close(self) -> None:
        """It ends once its turn and its background work have."""
        self.takes_prompts = False
        self._unwritten.put(self._close_input)

    def _close_input(self) -> None:
        with contextlib.suppress(OSError):
            if self.process.stdin:
                self.process.stdin.close()

    def close_if_idle(self) -> None:
        longest = core.DAY if self.has_tasks else RUN_IDLE_SECONDS  # a dev server that a reply started should stay
        if self._idle_since and not self._awaited and time.monotonic() > self._idle_since + longest:
            self.close()

    def end(self) -> None:
        self.tree.end()
        self.process.wait()

    def leave_running(self) -> None:
        """Without a reader it would fail at its next line of output."""
        if self.process.poll() is None and self.process.stdout:
            with contextlib.suppress(OSError, ValueError):
                core.spawn_detached(
                    [sys.executable, "-I", "-S", "-c", DRAIN], dict(os.environ), {0: self.process.stdout.fileno()}
                )

    def submit(self, session_id: str, prompt: str, on_answer: OnAnswer) -> None:
        self._results = queue.SimpleQueue()
        self.send({"prompt": prompt}, on_answer)

    def commands(self) -> dict[str, bool]:
        return self._commands

    def run_command(self, session_id: str, name: str, arguments: str, *, is_own: bool) -> Json:
        results = self._results = queue.SimpleQueue()
        answer = self.ask({"prompt": f"/{name} {arguments}".strip()}, None)
        if is_own or "result" not in answer:
            return answer
        result = results.get()
        if result.get("is_error"):
            return {"error": result.get("result") or result.get("subtype")}
        return {"result": {"text": result.get("result")}}

    def set_model(self, session_id: str, model: str) -> Json:
        return self.ask({"subtype": "set_model", "model": model})

    def abort_turn(self, session_id: str) -> Json:
        if "error" in self.ask({"subtype": "interrupt", "cancel_queued": True}, 1):
            self.tree.end()
        return {}

    def stop_task(self, session_id: str, task_id: str) -> Json:
        return self.ask({"subtype": "stop_task", "task_id": task_id}, 2)
