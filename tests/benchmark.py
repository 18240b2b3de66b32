"""Times each interface as a multiple of `python3 -c pass`, measured in turn with it: python3 tests/benchmark.py [RUNS]

It installs into a throw-away HOME, with the interpreter that runs it, and posts to a stand-in on loopback.
"""

import json
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from browser import Browser
from fake_feishu import Feishu
from sandbox import HEADLESS, Sandbox
from transcripts import append, assistant, result, thinking, tool, user

RUNS = int(sys.argv[1]) if sys.argv[1:] else 21
WORDS = "the cache retry `token_store.py` **parser** returns config key 修改 测试 配置 https://example.com/a 已经 错误"
# The least that a notifier does if it posts before it returns: no transcript, no card.
INLINE_PYTHON = """import json, sys, urllib.request as u
body = {"msg_type": "text", "content": {"text": "Claude: " + json.load(sys.stdin)["last_assistant_message"]}}
u.urlopen(sys.argv[1], json.dumps(body).encode()).read()"""
rng = random.Random()


def prose(words):
    return " ".join(rng.choices(WORDS.split(), k=words)) + "."


def steps(calls, result_bytes):
    for call in range(calls):
        if call % 3 == 0:
            yield assistant(thinking(prose(40)), prose(12))
        yield assistant(tool("Bash", f"call{call}", command="pytest -q"))
        yield result(f"call{call}", "x = load('a')\n" * (rng.randrange(2 * result_bytes) // 14))


def write_history(box, size):
    box.transcript.unlink(missing_ok=True)
    earlier = append(box.transcript, user("earlier"), *steps(10, 3000), assistant("Done.")).read_bytes()
    box.transcript.write_bytes(earlier * (size // len(earlier)))


class Bench:
    def __init__(self, box, feishu):
        self.box, self.feishu = box, feishu

    def launch(self, command, event, env=()):
        raw, self._cards = json.dumps(event).encode(), len(self.feishu.messages)
        self._started = time.perf_counter()
        process = self.box.start(command, env)
        process.stdin.write(raw)
        process.stdin.close()
        return process

    def until_exit(self, process):
        process.wait()
        return time.perf_counter() - self._started

    def until_card(self):
        self.feishu.wait(self._cards + 1)
        return self.feishu.arrivals[self._cards] - self._started

    def post(self, command, event, env=()):
        times = {"returns": self.until_exit(self.launch(command, event, env)), "card posted": self.until_card()}
        self.box.settle()
        return times

    def approve(self, event, cold=False):
        if cold:
            self.box.server("stop")
        hook = self.launch(self.box.command("PermissionRequest"), event)
        to_card = self.until_card()
        page = Browser().open(self.feishu.messages[-1].link("allow"))
        self._started = time.perf_counter()
        page.submit()
        to_exit = self.until_exit(hook)
        assert b'"allow"' in hook.stdout.read()
        return {"card posted": to_card, "confirm to exit": to_exit}

    def report(self, name, measure):
        rows = []
        for _ in range(RUNS):
            rows.append({"baseline": self.until_exit(self.launch(["python3", "-c", "pass"], {})), **measure()})
            self.box.close_finished()
        medians = {key: statistics.median(row[key] for row in rows) for key in rows[0]}
        baseline = medians.pop("baseline")
        ratios = ", ".join(f"{key} {seconds / baseline:.1f}x" for key, seconds in medians.items())
        print(f"{name:<50} {ratios}  (1x = {baseline * 1000:.1f} ms)", flush=True)


def report_idle_server(box):
    def status(field):
        return sum(int(re.search(rf"^{field}:\s*(\d+)", path.read_text(), re.M)[1]) for path in paths)

    (pid,) = box.processes("--on-demand")
    paths = [Path(f"/proc/{pid}/status")]
    memory = status("VmRSS") * 1024 / 1e6
    paths = list(Path(f"/proc/{pid}/task").glob("*/status"))
    before = status("voluntary_ctxt_switches")
    time.sleep(5)
    wake_ups = status("voluntary_ctxt_switches") - before
    print(f"Server with one request waiting: {memory:.1f} MB, {wake_ups} wake-ups in 5 s")


def run(box, feishu):
    feishu.limits_rate = False
    box.install("--webhook", feishu.url)
    bench, hook = Bench(box, feishu), box.command()

    def stop(calls=10, result_bytes=6000):
        return box.turn(prose(100) + "\n\nShall I go on?", before=steps(calls, result_bytes))

    def headless_request():
        return box.request(command="make") | {"session_id": str(rng.random())}

    print(f"Python {sys.version.split()[0]}, median of {RUNS}")
    for name, size in (("new session", 0), ("200 MB transcript", 200_000_000)):
        write_history(box, size)
        bench.report(f"Stop, {name}", lambda: bench.post(hook, stop()))
    bench.report("Stop, a 2 MB turn of 100 calls", lambda: bench.post(hook, stop(100, 20_000)))
    direct = ["python3", box.folder / "claude_notify.py"]
    bench.report("Stop, plain python3 claude_notify.py", lambda: bench.post(direct, stop()))
    bench.report(
        "Reference: urllib post, inline", lambda: bench.post(["python3", "-c", INLINE_PYTHON, feishu.url], stop())
    )
    bench.report("Permission, claude -p", lambda: bench.post(hook, headless_request(), HEADLESS))
    small, large = (
        box.request(command="npm install left-pad"),
        box.request("Write", file_path="/a", content=prose(150_000)),
    )
    bench.report("Permission, server not yet up", lambda: bench.approve(small, cold=True))
    bench.report("Permission, server up", lambda: bench.approve(small))
    bench.report("Permission, server up, 1 MB Write", lambda: bench.approve(large))
    box.server("stop")
    bench.launch(hook, small)
    bench.until_card()
    if sys.platform == "linux":
        report_idle_server(box)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, Feishu() as stand_in, Sandbox(Path(root).resolve()) as sandbox:
        run(sandbox, stand_in)
