"""Times what a user waits for, in multiples of `python3 -c pass` measured in turn with it.

    python3 tests/benchmark.py [--runs N] [hook] [tls] [page] [chat] [text]

It installs into a throw-away HOME, with the interpreter that runs it, and talks to stand-ins on loopback.
The inputs are drawn anew on each run. Memory figures need Linux, and `tls` needs openssl.
"""

import argparse
import contextlib
import json
import random
import re
import shutil
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from browser import Browser
from fake_app import FeishuApp
from fake_feishu import Feishu
from network import make_certificate
from sandbox import HEADLESS, REPOSITORY, Sandbox
from stand_in import until
from transcripts import append, assistant, result, thinking, tool, user

WORDS = "the cache retry `token_store.py` **parser** returns config key 修改 测试 配置 https://example.com/a 已经 错误"
rng = random.Random()


def prose(words):
    return " ".join(rng.choices(WORDS.split(), k=words)) + "."


def steps(calls, result_bytes=6000, written_words=0):
    for call in range(calls):
        if call % 3 == 0:
            yield assistant(thinking(prose(40 + written_words)), prose(12 + written_words))
        yield assistant(tool("Bash", f"call{call}", command="pytest -q " + prose(written_words)))
        yield result(f"call{call}", "x = load('a')\n" * (rng.randrange(2 * result_bytes) // 15))


def proc_field(path, field):
    with contextlib.suppress(OSError, TypeError):
        return int(re.search(rf"^{field}:\s*(\d+)", Path(path).read_text(), re.M)[1])
    return 0


def peak_megabytes(pid):
    return proc_field(f"/proc/{pid}/status", "VmHWM") * 1024 / 1e6


class Bench:
    def __init__(self, box, feishu, runs):
        self.box, self.feishu, self.runs = box, feishu, runs
        feishu.limits_rate = False
        box.install()
        box.configure(**getattr(feishu, "settings", None) or {"FEISHU_WEBHOOK_URL": feishu.url}, NOTIFY_LANG="en")
        self.hook = box.command()
        self.history(50_000)

    def history(self, size):
        self.box.transcript.unlink(missing_ok=True)
        earlier = append(self.box.transcript, user("earlier"), *steps(10, 3000), assistant("Done.")).read_bytes()
        with self.box.transcript.open("ab") as file:
            file.writelines([earlier] * (size // len(earlier)))

    def turn(self, *shape):
        return self.box.turn(prose(100) + "\n\nShall I go on?", before=steps(*shape or [5]))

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
        until(lambda: len(self.feishu.messages) > self._cards)
        return self.feishu.arrivals[self._cards] - self._started

    def post(self, event, command=None, env=()):
        event = {**event, "session_id": str(rng.getrandbits(64))}  # or a repeated event would get no card
        times = {"returns": self.until_exit(self.launch(command or self.hook, event, env)), "card": self.until_card()}
        self.box.settle()
        return times

    def approve(self, event, cold=False, env=()):
        if cold:
            self.box.server("stop")
        hook = self.launch(self.box.command("PermissionRequest"), event, env)
        to_card, card = self.until_card(), self.feishu.messages[-1]
        if isinstance(self.feishu, FeishuApp):
            self.feishu.link()
            self._started = time.perf_counter()
            self.feishu.press(card, "Deny")
        else:
            page = Browser().open(card.link("deny"))
            self._started = time.perf_counter()
            page.submit()
        to_exit = self.until_exit(hook)
        assert b'"deny"' in hook.stdout.read()
        time.sleep(0.35)  # keeps the changes to earlier cards apart from the next measurement, mostly
        return {"card": to_card, "click to decision": to_exit}

    def reply(self, card):
        self._cards = len(self.feishu.messages)
        self.feishu.link()
        self._started = time.perf_counter()
        self.feishu.say("go", card)
        to_receipt = self.until_card()
        until(lambda: len(self.feishu.messages) > self._cards + 1)
        self.box.settle()
        return {"receipt": to_receipt}

    def worker_peak(self, event):
        self.feishu.latency = 0.3  # so that the worker can be found
        self.launch(self.hook, {**event, "session_id": "peak"} | {"stop_hook_active": rng.random()}).wait()
        (pid,), peak = self.box.processes("--worker"), 0
        while now := peak_megabytes(pid):
            peak = now
        self.feishu.latency = 0
        return f", worker peak {peak:.0f} MB"

    def report(self, name, measure, extra=str):
        rows = []
        for _ in range(self.runs):
            rows.append({"baseline": self.until_exit(self.launch(["python3", "-c", "pass"], {})), **measure()})
            self.box.close_finished()
        medians = {key: statistics.median(row[key] for row in rows) for key in rows[0]}
        baseline = medians.pop("baseline")
        ratios = ", ".join(f"{key} {seconds / baseline:.1f}x" for key, seconds in medians.items())
        print(f"{name:<52} {ratios}{extra()}  (1x = {baseline * 1000:.1f} ms)", flush=True)

    def report_stop(self, name, event):
        self.report(name, lambda: self.post(event), lambda: self.worker_peak(event))

    def report_requests(self, where):
        small = self.box.request(command="npm install left-pad")
        large = self.box.request("Write", file_path="/a", content=prose(110_000))
        self.report(f"Permission, {where}, server not yet up", lambda: self.approve(small, cold=True))
        self.report(f"Permission, {where}", lambda: self.approve(small))
        self.report(f"Permission, {where}, 1 MB Write", lambda: self.approve(large))
        self.box.server("stop")
        self.launch(self.box.command("PermissionRequest"), small)
        self.until_card()
        time.sleep(1)
        (pid,) = self.box.processes("--on-demand")
        threads = list(Path(f"/proc/{pid}/task").glob("*/status"))
        before = sum(proc_field(thread, "voluntary_ctxt_switches") for thread in threads)
        time.sleep(10)
        wake_ups = sum(proc_field(thread, "voluntary_ctxt_switches") for thread in threads) - before
        hook = max(map(peak_megabytes, self.box.processes("claude_notify.py")))
        print(
            f"One request waiting: hook {hook:.0f} MB, server {peak_megabytes(pid):.0f} MB, {wake_ups} wake-ups in 10 s"
        )


def time_hook(box, runs):
    with Feishu() as feishu:
        bench = Bench(box, feishu, runs)
        for name, size in (("50 KB", 50_000), ("500 MB", 500_000_000), ("5 MB", 5_000_000)):
            bench.history(size)
            bench.report_stop(f"Stop, {name} transcript", event := bench.turn())
        plain = ["python3", box.folder / "claude_notify.py"]
        bench.report("Stop, 5 MB, as a plain script", lambda: bench.post(event, plain))
        feishu.latency = 0.3
        bench.report("Stop, 5 MB, Feishu 300 ms away", lambda: {"returns": bench.post(event)["returns"]})
        feishu.latency = 0
        bench.report("StopFailure", lambda: bench.post(box.event("StopFailure", error="rate_limit")))
        waiting = box.event("Notification", notification_type="elicitation_dialog", message="Pick one")
        bench.report("Notification", lambda: bench.post(waiting))
        bench.report("Permission under claude -p", lambda: bench.post(box.request(command="make"), env=HEADLESS))
        bench.report_stop("Stop, one turn of 50 MB: 2,500 tool results", bench.turn(2500, 20_000))
        bench.report_stop("Stop, one turn of 50 MB: Claude's own words", bench.turn(3200, 100, 1000))
        bench.report_stop("Stop, one turn of 50 MB: five 10 MB tool results", bench.turn(5, 10_000_000))


def time_tls(box, runs):
    """The stand-in's certificate is added to a copy of this system's own, in both of the usual layouts."""
    context, certificate = make_certificate(box.root)
    bundle, folder = box.root / "bundle.pem", box.root / "certs"
    bundle.write_bytes(Path(ssl.get_default_verify_paths().cafile).read_bytes() + certificate.read_bytes())
    shutil.copytree(ssl.get_default_verify_paths().capath, folder)
    name = subprocess.check_output(["openssl", "x509", "-hash", "-noout", "-in", certificate], text=True).strip()
    shutil.copy(certificate, folder / f"{name}.0")
    env = {"SSL_CERT_FILE": str(bundle), "SSL_CERT_DIR": str(folder)}
    with Feishu(context) as feishu:
        bench = Bench(box, feishu, runs)
        bench.history(5_000_000)
        event, request = bench.turn(), box.request(command="make")
        bench.report("Stop, 5 MB, TLS, indexed certificates (Debian)", lambda: bench.post(event, env=env))
        only_bundle = {**env, "SSL_CERT_DIR": str(box.project)}
        bench.report("Stop, 5 MB, TLS, one bundle of certificates", lambda: bench.post(event, env=only_bundle))
        bench.report("Permission, page, TLS", lambda: bench.approve(request, env=env))
    with FeishuApp(context) as app:
        bench = Bench(box, app, runs)
        bench.history(5_000_000)
        event = bench.turn()
        bench.report("Stop, 5 MB, app, TLS", lambda: bench.post(event, env=env))
        bench.report("Permission, chat, TLS", lambda: bench.approve(request, env=env))
        print(f"After those, the server's peak is {peak_megabytes(box.processes('--on-demand')[0]):.0f} MB")


def time_page(box, runs):
    with Feishu() as feishu:
        Bench(box, feishu, runs).report_requests("page")


def time_chat(box, runs):
    (box.root / "bin" / "claude").symlink_to(REPOSITORY / "tests" / "fake_claude.py")
    with FeishuApp() as app:
        bench = Bench(box, app, runs)
        bench.history(5_000_000)
        bench.report_stop("Stop, 5 MB, app", bench.turn())
        card = app.messages[-1]
        bench.report("Reply", lambda: bench.reply(card))
        bench.report_requests("chat")


def time_text(box, runs):
    subprocess.run([sys.executable, REPOSITORY / "tests" / "benchmark_text.py"], env=box.env, check=True)


if __name__ == "__main__":
    parts = {"hook": time_hook, "tls": time_tls, "page": time_page, "chat": time_chat, "text": time_text}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=21)
    parser.add_argument("parts", nargs="*", metavar="PART", choices=[[], *parts])
    options = parser.parse_args()
    print(f"Python {sys.version.split()[0]}, median of {options.runs}", flush=True)
    for part in options.parts or parts:
        with tempfile.TemporaryDirectory() as root, Sandbox(Path(root).resolve()) as sandbox:
            parts[part](sandbox, options.runs)
