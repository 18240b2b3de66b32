"""Stands in for an open Claude Code that has loaded our mod. It runs the mod's own two commands."""

import contextlib
import json
import os
import re
import signal
import threading

from sandbox import SESSION, Desk
from stand_in import until

COMMANDS = [{"name": name, "source": "builtin"} for name in ("compact", "clear", "model", "config")]
COMMANDS += [{"name": "greet", "source": "user"}, {"name": "radio", "source": "plugin"}]


class Mod(Desk):
    def __init__(self, box, session=SESSION, mode="default"):
        super().__init__(box)
        self.session, self.mode, self.turn = session, mode, None
        self.prompts, self.orders, self.on_prompt = [], [], list
        self.drop = None  # why Claude Code would not take a prompt
        self.takes_prompts = threading.Event()
        self.takes_prompts.set()
        self._lock = threading.Lock()
        self.last_key(999)
        self.status("idle", sessionId=session)
        source = (box.plugin / "hooks/register.js").read_text()
        # Our commands are not children of the process that stands in for Claude Code.
        texts = re.findall(r'= (?:\["/bin/sh", "-c", )?(".*")', source)  # 0.3.0's mod has the script alone
        commands = [json.loads(text).replace("$PPID", str(self.process.pid)) for text in texts]
        bridge, self._report = commands
        self.bridge = box.start(["sh", "-c", bridge], {**self.env, "CLAUDE_PROJECT_DIR": str(box.project)})
        self.bridge.stdin.write(b'{"hook_event_name": "ModBridge"}')
        self.bridge.stdin.close()
        self._thread = threading.Thread(target=self._obey, daemon=True)
        self._thread.start()
        box.at_exit.append(self._finish)
        self.wait_until_known()

    def status(self, status, **fields):
        super().status(status, entrypoint="cli", **fields)

    def wait_until_known(self):
        until(
            lambda: (
                (bridges := self._box.status().get("bridges")) and (self.session in bridges or not self._box.has_bot)
            )
        )

    def close(self):
        os.killpg(self.bridge.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()

    def _finish(self):
        """Or its thread could read from a descriptor that is the next test's by then."""
        self.takes_prompts.set()
        self._thread.join(30)

    def report(self, **fields):
        with self._lock:
            state = {"session_id": self.session, "cwd": str(self._box.project), "turn_id": self.turn}
            report = {"hook_event_name": "ModReport", **state, "permission_mode": self.mode, **fields}
            self._box.run(["sh", "-c", self._report], self.env, report)

    def begin_turn(self):
        self.turn = "turn"
        self.status("busy", sessionId=self.session)
        self.report(about="turn.start")

    def end_turn(self, answer=None):
        if answer:
            self._box.fire({**self._box.turn(answer), "session_id": self.session}, self.env, wait=False)
        self.turn = None
        self.status("idle", sessionId=self.session)
        self.report(about="turn.complete")

    def _carry_out(self, order):
        if order["do"] == "commands":
            return COMMANDS
        if order["do"] == "submit" and not self.drop:
            self.takes_prompts.wait(30)
            self.begin_turn()
            self.prompts.append(order["text"])
            self.on_prompt()
        if order["do"] == "abort":
            self.end_turn()
        if order.get("command") == "plan":
            self.mode = "plan"
        if order.get("command") == "greet":
            self.begin_turn()
        if order.get("command") == "clear":
            self.session = "cleared"
        return {"drop": self.drop}

    def _obey(self):
        with contextlib.suppress(ValueError):  # the test is over
            for order in map(json.loads, self.bridge.stdout):
                self.orders.append(order)
                has_moved = order.get("session", self.session) != self.session
                self.report(
                    id=order["id"], answer={"has_moved": True} if has_moved else {"result": self._carry_out(order)}
                )
