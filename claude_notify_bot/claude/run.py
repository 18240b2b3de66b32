"""The way into a closed conversation: a `claude -p` of our own."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections import deque

import claude_notify as core
from callback_server import claude_program, start_thread
from claude_notify import Json, mapping, string
from claude_notify_bot.claude.channel import Channel, listed_commands
from claude_notify_bot.claude.launch import Launch

RUN_IDLE_SECONDS = 600


class Run(Channel):
    """A `claude -p` that stays to take further prompts."""

    def __init__(self, launch: Launch, session: str, arguments: list[str]) -> None:
        import subprocess

        super().__init__()
        streams = ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
        self.process = subprocess.Popen(
            [*claude_program(launch.command, launch.environment), "-p", *arguments, *(launch.options or []), *streams],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=launch.folder,
            env={**launch.environment, "PWD": launch.folder, core.REPLY_VARIABLE: session},
            umask=launch.umask,
            start_new_session=True,
        )
        self.has_tasks = self.has_compacted = False
        self.idle_since = time.monotonic()
        self._complaints: deque[bytes] = deque(maxlen=20)  # its last lines that were no JSON
        self._turn: queue.SimpleQueue[Json] = queue.SimpleQueue()
        self._writing = threading.Lock()
        start_thread(self._read)

    def _write(self, message: Json) -> None:
        assert self.process.stdin
        with self._writing, contextlib.suppress(OSError, ValueError):  # the reader sees that it has ended
            self.process.stdin.write(core.encode(message) + b"\n")
            self.process.stdin.flush()

    def _write_order(self, order_id: str, order: Json) -> None:
        self._write({"type": "control_request", "request_id": order_id, "request": order})

    def _take(self, message: Json) -> None:
        kind, subtype = message.get("type"), message.get("subtype")
        if kind == "control_response":
            response = mapping(message.get("response"))
            answer = {"result": response.get("response")}
            if response.get("subtype") != "success":
                answer = {"error": response.get("error")}
            self.note_answer(string(response.get("request_id")), answer)
        elif kind == "result":
            self.is_in_turn, self.idle_since = False, time.monotonic()
            self._turn.put(message)
        elif subtype == "init":
            self.is_in_turn = True
        elif subtype == "compact_boundary":
            self.has_compacted = True
        elif subtype == "background_tasks_changed":
            self.has_tasks = bool(message.get("tasks"))

    def _read(self) -> None:
        assert self.process.stdout
        with self.process.stdout as output:
            while line := output.readline(core.MAX_LINE_BYTES):
                if message := core.parse_object(line):
                    self._take(message)
                else:
                    self._complaints.append(line[-core.MAX_BODY_BYTES :])
        self.close()
        self.process.wait()
        self.note_end()
        self._turn.put(self._exit_result())

    def _exit_result(self) -> Json:
        complaints = b"".join(self._complaints).decode("utf-8", "replace").strip()
        return {"is_error": True, "result": complaints, "exit_code": self.process.returncode}

    def submit(self, prompt: str) -> queue.SimpleQueue[Json]:
        """Returns where the turn's result will come."""
        turn: queue.SimpleQueue[Json] = queue.SimpleQueue()
        self._turn = turn
        self.is_in_turn, self.has_compacted = True, False
        self._write({"type": "user", "message": {"role": "user", "content": prompt}})
        if not self.is_open:
            self.is_in_turn = False
            turn.put(self._exit_result())
        return turn

    @property
    def takes_prompts(self) -> bool:
        return self.is_open and not (self.process.stdin and self.process.stdin.closed)

    def close(self) -> None:
        """It ends once its turn and its background work have."""
        assert self.process.stdin
        with self._writing, contextlib.suppress(OSError):
            self.process.stdin.close()

    def close_if_idle(self) -> None:
        longest = core.DAY if self.has_tasks else RUN_IDLE_SECONDS  # a dev server that a reply started should stay
        if not self.is_in_turn and time.monotonic() > self.idle_since + longest:
            self.close()

    def leave_running(self) -> None:
        """Without a reader it would fail at its next line of output."""
        if self.is_open and self.process.stdout:
            with contextlib.suppress(OSError, ValueError):
                core.spawn_detached(["/bin/cat"], {}, {0: self.process.stdout.fileno()})

    def abort_turn(self) -> Json:
        answer = self.ask({"subtype": "interrupt"}, 1)
        if "error" in answer:  # it may not have started to listen yet
            self.process.terminate()
        return {}

    def stop_task(self, task_id: str) -> Json:
        return self.ask({"subtype": "stop_task", "task_id": task_id}, 2)

    def commands(self) -> dict[str, bool]:
        return listed_commands(mapping(self.ask({"subtype": "initialize"}).get("result")).get("commands"))
