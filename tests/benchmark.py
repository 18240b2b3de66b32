"""Times what a user waits for, in multiples of `python3 -c pass` measured in turn with it.

    python3 tests/benchmark.py [--runs N] [hook] [tls] [page] [chat] [commands] [text]

It installs into a throw-away HOME, with the interpreter that runs it, and talks to stand-ins on loopback.
The inputs are drawn anew on each run. `tls` needs openssl.
See also benchmark_load.py and benchmark_client.py.
"""

import argparse
import json
import random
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
from fake_mod import Mod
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


class Bench:
    def __init__(self, box, feishu, runs):
        self.box, self.feishu, self.runs = box, feishu, runs
        feishu.limits_rate = False
        box.install()
        box.tune(AFTER_CLICK_SECONDS=0.1)  # nobody waits for this one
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

    def post(self, event, command=None, env=(), cold=False):
        if cold:
            self.box.server("stop")
        event = {**event, "session_id": str(rng.getrandbits(64))}  # or a repeated event would get no card
        times = {"returns": self.until_exit(self.launch(command or self.hook, event, env)), "card": self.until_card()}
        self.box.settle()
        return times

    def approve(self, event, cold=False, env=()):
        if cold:
            self.box.server("stop")
        hook = self.launch(self.box.command("PermissionRequest"), event, env)
        to_card, card = self.until_card(), self.feishu.messages[-1]
        self.box.settle()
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
        until(lambda: not self.box.outbox)  # keeps the change to this card apart from the next measurement
        return {"card": to_card, "click to decision": to_exit}

    def say(self, content, to=None, **fields):
        """The time until our first answer to a message."""
        self._cards = len(self.feishu.messages)
        self.feishu.link()
        self._started = time.perf_counter()
        self.feishu.say(content, to, **fields)
        to_answer = self.until_card()
        self.box.settle()
        return to_answer

    def reply(self, card, content="go", **fields):
        to_receipt = self.say(content, card, **fields)
        until(lambda: len(self.feishu.messages) > self._cards + 1)
        self.box.settle()
        return {"receipt": to_receipt}

    def turn_page(self, card, label):
        action = self.feishu.action(card, label)
        link, acks = self.feishu.link(), len(self.feishu.link().acks)
        started = time.perf_counter()
        self.feishu.press(card, action)
        while len(link.acks) == acks:
            time.sleep(0.0002)
        return {"page": time.perf_counter() - started}

    def report(self, name, measure):
        measure()  # so that the server is up, unless the measurement stops it
        rows = []
        for _ in range(self.runs):
            rows.append({"baseline": self.until_exit(self.launch(["python3", "-c", "pass"], {})), **measure()})
            self.box.close_finished()
        medians = {key: statistics.median(row[key] for row in rows) for key in rows[0]}
        baseline = medians.pop("baseline")
        ratios = ", ".join(f"{key} {seconds / baseline:.1f}x" for key, seconds in medians.items())
        print(f"{name:<52} {ratios}  (1x = {baseline * 1000:.1f} ms)", flush=True)

    def report_stop(self, name, event):
        self.report(name, lambda: self.post(event))

    def report_requests(self, where):
        small = self.box.request(command="npm install left-pad")
        self.report(f"Permission, {where}, server not yet up", lambda: self.approve(small, cold=True))
        self.report(f"Permission, {where}", lambda: self.approve(small))
        for name, words in (("3 KB", 330), ("30 KB", 3300), ("1 MB", 110_000)):
            write = self.box.request("Write", file_path="/a", content=prose(words).replace(" the ", "\n"))
            self.report(f"Permission, {where}, {name} Write", lambda write=write: self.approve(write))


def time_hook(box, runs):
    with Feishu() as feishu:
        bench = Bench(box, feishu, runs)
        for name, size in (("50 KB", 50_000), ("500 MB", 500_000_000), ("5 MB", 5_000_000)):
            bench.history(size)
            bench.report_stop(f"Stop, {name} transcript", event := bench.turn())
        bench.report("Stop, 5 MB, server not yet up", lambda: bench.post(event, cold=True))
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
        for name, words in (("10 KB", 1100), ("100 KB", 11_000)):
            bench.report_stop(f"Stop, an answer of {name}", box.turn(prose(words) + "\n\nShall I go on?"))
        bench.report_stop("Stop, an answer of 1 MB of KEY=", box.turn("KEY=" * 250_000 + "\n\nShall I go on?"))
        box.server("stop")
        (box.folder / "callback_server.py").unlink()
        bench.history(5_000_000)
        bench.report_stop("Stop, 5 MB, one file alone", bench.turn())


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


def time_page(box, runs):
    with Feishu() as feishu:
        Bench(box, feishu, runs).report_requests("page")


def time_chat(box, runs):
    with FeishuApp() as app:
        bench = Bench(box, app, runs)
        bench.history(5_000_000)
        bench.report_stop("Stop, 5 MB, app", bench.turn())
        bench.report_requests("chat")


def time_commands(box, runs):
    box.use_client(REPOSITORY / "tests" / "fake_claude.py")
    subprocess.run(["git", "init", "-q"], cwd=box.project, env=box.env, check=True)
    with FeishuApp() as app:
        bench = Bench(box, app, runs)
        box.fire(bench.turn(), HEADLESS)
        card = app.wait()
        bench.report("Reply to a run of ours", lambda: bench.reply(card))
        bench.report("/new", lambda: bench.reply(card, "/new go"))
        for name, size in (("2 MB", 2_000_000), ("20 MB", 20_000_000)):
            app.files["i"] = ("image", rng.randbytes(size))
            picture = {"content": {"image_key": "i"}, "message_type": "image"}
            bench.report(f"Reply with a picture of {name}", lambda picture=picture: bench.reply(card, **picture))
        for command in ("/help", "/unmute", "/stop"):
            bench.report(command, lambda command=command: {"answer": bench.say(command)})
        for name, words in (("10 KB", 1100), ("100 KB", 11_000)):
            (box.project / "new.txt").write_text(prose(words).replace(" the ", "\n"))
            bench.report(f"/diff of {name}", lambda: {"answer": bench.say("/diff", card)})
        for name, words in (("100 KB", 11_000), ("1 MB", 110_000)):
            count = len(app.cards)
            box.ask(box.request("Write", file_path="/a", content=prose(words)))
            request = app.wait(count + 1)
            bench.report(f"A page of a {name} request", lambda request=request: bench.turn_page(request, "Next page"))
        box.kill()
        mods = []
        for count in (4, 40):
            for number in range(len(mods), count):
                mods.append(mod := Mod(box, f"s{number}"))
                box.transcript = box.transcript.with_name(f"s{number}.jsonl")
                bench.history(500_000)
                mod.end_turn(rng.choice(["Done.", "Shall I go on?"]))
                if number % 2:
                    append(box.transcript, user("go"), *steps(5), assistant(tool("Bash", command="make")))
                    mod.begin_turn()
            box.settle()
            bench.report(f"/status with {count} sessions", lambda: {"answer": bench.say("/status")})


def time_text(box, runs):
    subprocess.run([sys.executable, REPOSITORY / "tests" / "benchmark_text.py"], env=box.env, check=True)


if __name__ == "__main__":
    parts = {"hook": time_hook, "tls": time_tls, "page": time_page, "chat": time_chat}
    parts.update(commands=time_commands, text=time_text)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=21)
    parser.add_argument("parts", nargs="*", metavar="PART", choices=[[], *parts])
    options = parser.parse_args()
    print(f"Python {sys.version.split()[0]}, median of {options.runs}", flush=True)
    for part in options.parts or parts:
        with tempfile.TemporaryDirectory() as root, Sandbox(Path(root).resolve()) as sandbox:
            parts[part](sandbox, options.runs)
