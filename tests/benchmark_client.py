"""Times with the real Claude Code client, in a loopback-only network namespace. Needs what its tests need.

TEST_CLAUDE_BIN=... .venv-3.15/bin/python tests/benchmark_client.py
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import isolation
from fake_app import FeishuApp
from real_client import Terminal, bash, chat_client, leave_at
from sandbox import Sandbox
from stand_in import until

RUNS = 11


def show(name, times):
    print(f"{name:<48} median {statistics.median(times) * 1000:.0f} ms, longest {max(times) * 1000:.0f} ms", flush=True)


def start_up(client):
    started = time.perf_counter()
    client.terminals.append(terminal := Terminal(client, ["--permission-mode", "default"]))
    until(lambda: "❯" in terminal.screen())
    elapsed = time.perf_counter() - started
    time.sleep(1)
    terminal.close()
    return elapsed


def time_start_up(client):
    times, aside = {True: [], False: []}, client.box.root / "plugin"
    for _ in range(RUNS):
        times[True].append(start_up(client))
        client.box.plugin.rename(aside)
        times[False].append(start_up(client))
        aside.rename(client.box.plugin)
    show("Start-up with the plugin", times[True])
    show("Start-up without it", times[False])


def time_replies(client, app):
    client.allow("Bash")
    leave_at(client.interactive("Go on?"), "Go on?")
    card = app.wait()
    for name, words in (("20 characters", "word " * 4), ("20,000 characters", "word " * 4000)):
        times, answers = [], []
        for _ in range(RUNS):
            count, started = len(app.cards), time.perf_counter()
            app.say(words, card)
            assert "Done." in app.wait(count + 1).text
            assert client.model.arrivals[-1] > started
            times.append(client.model.arrivals[-1] - started)
            answers.append(app.arrivals[-1] - client.model.arrivals[-1])
            time.sleep(1)
        show(f"Reply of {name} to the model's request", times)
        show("  and from there to its card", answers)
    times = []
    for _ in range(RUNS):
        client.model.script.append(bash("sleep 50"))
        app.tell("work", card)
        time.sleep(4)
        started = time.perf_counter()
        assert app.ask("/stop").text.startswith("已停止")
        times.append(app.arrivals[-1] - started)
    show("/stop during a command, to its confirmation", times)


if __name__ == "__main__":
    if not isolation.is_isolated():
        env = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin", "TEST_CLAUDE_BIN": os.environ["TEST_CLAUDE_BIN"]}
        os.execvpe("unshare", [*isolation.UNSHARE, sys.executable, __file__], {**env, "TEST_ISOLATED": "1"})
    with (
        tempfile.TemporaryDirectory() as root,
        FeishuApp() as stand_in,
        Sandbox(Path(root).resolve()) as box,
        chat_client(box, stand_in) as real,
    ):
        time_start_up(real)
        time_replies(real, stand_in)
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115 (closing a client prints what a failed test would show)
