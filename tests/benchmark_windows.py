"""Times under Wine, in multiples of that Python's own `-c pass`. Needs what the tests in windows/ need.

TEST_WINE=... .venv-3.15/bin/python tests/benchmark_windows.py
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import isolation
from fake_app import FeishuApp
from stand_in import until
from windows.wine import Windows

RUNS = 15
# It stays, as Claude Code does, so that Wine's own start is not timed.
STARTER = """
import json, subprocess, sys
for line in sys.stdin:
    command, event = json.loads(line)
    subprocess.run(command, input=event.encode(), stdout=subprocess.PIPE)
    print(flush=True)
"""


class Bench:
    def __init__(self, windows, app):
        self.windows, self.app = windows, app
        self.starter = windows.start("python", "-c", STARTER)

    def start(self, command, event):
        line = json.dumps([command, json.dumps(event)]).encode() + b"\n"
        started = time.perf_counter()
        self.starter.stdin.write(line)
        self.starter.stdin.flush()
        return started

    def until_exit(self, started):
        assert self.starter.stdout.readline()
        return time.perf_counter() - started

    def fire(self, name, **fields):
        """A request is denied as soon as its card is there."""
        count = len(self.app.messages)
        event = {"hook_event_name": name, "session_id": os.urandom(8).hex(), **fields}
        started = self.start(self.windows.command(name), event)
        if name == "Stop":
            times = {"returns": self.until_exit(started)}
            card = self.app.wait(count + 1)
        else:
            card, pressed = self.app.wait(count + 1), time.perf_counter()
            self.app.press(card, "Deny")
            times = {"click to decision": self.until_exit(pressed)}
        until(lambda: not any(self.windows.folder.glob("state/outbox/*")))
        return {**times, "card": self.app.arrivals[count] - started}

    def report(self, title, name, **fields):
        self.fire(name, **fields)
        rows = [
            {"baseline": self.until_exit(self.start(["python", "-c", "pass"], {})), **self.fire(name, **fields)}
            for _ in range(RUNS)
        ]
        medians = {key: statistics.median(row[key] for row in rows) for key in rows[0]}
        baseline = medians.pop("baseline")
        ratios = ", ".join(f"{key} {seconds / baseline:.1f}x" for key, seconds in medians.items())
        print(f"{title:<32} {ratios}  (1x = {baseline * 1000:.0f} ms)", flush=True)


if __name__ == "__main__":
    if not isolation.is_isolated():
        env = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin", "TEST_WINE": os.environ["TEST_WINE"]}
        os.execvpe("unshare", [*isolation.UNSHARE, sys.executable, __file__], {**env, "TEST_ISOLATED": "1"})
    with tempfile.TemporaryDirectory() as root, FeishuApp() as stand_in:
        stand_in.limits_rate = False
        wine = Windows(Path(root))
        try:
            assert wine.install().wait() == 0
            wine.configure(**stand_in.settings, NOTIFY_LANG="en")
            bench = Bench(wine, stand_in)
            bench.report("Stop", "Stop", last_assistant_message="Shall I go on?")
            for size in (3_000, 30_000):
                arguments = {"file_path": "C:/a.py", "content": Path(os.__file__).read_text()[:size]}
                bench.report(
                    f"A Write of {size // 1000} KB", "PermissionRequest", tool_name="Write", tool_input=arguments
                )
        finally:
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115 (closing it prints what a failed test would show)
            wine.close()
