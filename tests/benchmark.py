"""Times what a user waits for, in multiples of `python3 -c pass` measured in turn with it.

    python3 tests/benchmark.py [--runs N] [PART ...]

The parts are hook, tls, page, chat, replies, commands, files, sessions, status and text.
It installs into a throw-away HOME, with the interpreter that runs it, and talks to stand-ins on loopback.
The inputs are drawn anew on each run. `tls` needs openssl.
See also benchmark_load.py, benchmark_client.py and benchmark_windows.py.
"""

import argparse
import base64
import json
import random
import shutil
import ssl
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import claude_notify as cn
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


def code(length):
    """Real source, from files of Python's own library that are drawn at random."""
    paths, text = list(Path(sysconfig.get_path("stdlib")).glob("*.py")), ""
    while len(text) < length:
        source = rng.choice(paths).read_text(encoding="utf-8")
        if not cn.find_secrets(source):  # which would need another press
            text += source
    return text[:length]


def log_lines(length):
    lines = (
        f"12:{rng.randrange(60):02} INFO GET /items/{rng.getrandbits(30)} 200 {prose(3)}\n" for _ in range(length // 40)
    )
    return "".join(lines).encode()[:length].decode(errors="ignore")


def steps(calls, result_bytes=6000, written_words=0):
    for call in range(calls):
        if call % 3 == 0:
            yield assistant(thinking(prose(40 + written_words)), prose(12 + written_words))
        yield assistant(tool("Bash", f"call{call}", command="pytest -q " + prose(written_words)))
        yield result(f"call{call}", "x = load('a')\n" * (rng.randrange(2 * result_bytes) // 15))


class Reactions(dict):
    """In place of the stand-in's list: when each message got its reaction."""

    def append(self, message_id):
        self[message_id] = time.perf_counter()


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
        for name, length in (("3 KB", 3000), ("30 KB", 30_000), ("1 MB", 1_000_000)):
            for kind, text in (("prose", prose(length // 9).replace(" the ", "\n")), ("code", code(length))):
                old, new = text[: len(text) // 2], text[len(text) // 2 :]
                for tool_name, arguments in (
                    ("Write", {"content": text}),
                    ("Edit", {"old_string": old, "new_string": new}),
                ):
                    event = self.box.request(tool_name, file_path="/a", **arguments)
                    self.report(f"Permission, {where}, {name} {tool_name} of {kind}", partial(self.approve, event))


class ChatBench(Bench):
    """With the stand-in `claude`. Each measurement checks that it got the answer it is named after."""

    def __init__(self, box, app, runs):
        box.use_client(REPOSITORY / "tests" / "fake_claude.py")
        app.reactions = Reactions()
        super().__init__(box, app, runs)

    def first_card(self):
        """Of a session that no terminal has open."""
        self.box.fire({**self.turn(), "permission_mode": "default"}, HEADLESS)
        return self.feishu.wait()

    def open_terminal(self):
        """Its session becomes the one that unquoted words go to."""
        mod, count = Mod(self.box, "terminal"), len(self.feishu.cards)
        self.begin_session(mod.session, 50_000)
        mod.end_turn("Shall I go on?")
        self.answer("/mode", "is in manual mode", self.feishu.wait(count + 1))
        return mod

    def say(self, content, to=None, **fields):
        self._cards = len(self.feishu.messages)
        self.feishu.link()
        self._started = time.perf_counter()
        return self.feishu.say(content, to, **fields)

    def answer(self, command, expected, to=None):
        self.say(command, to)
        to_answer, answer = self.until_card(), self.feishu.messages[self._cards]
        assert expected in json.dumps(answer, ensure_ascii=False), answer.text
        self.box.settle()
        return {"answer": to_answer}

    def until_reaction(self, message_id):
        return until(lambda: self.feishu.reactions.get(message_id)) - self._started

    def finish_run(self):
        """The turn has been held, since a reply that is answered at once gets no receipt."""
        count, release = len(self.feishu.cards), self.box.home / "go"
        release.touch()
        assert "Did: HOLD" in self.feishu.wait(count + 1).text
        release.unlink()
        self.box.settle()

    def reply_to_run(self, content="HOLD", to=None, **fields):
        to_receipt = self.until_reaction(self.say(content, to, **fields))
        self.finish_run()
        return {"receipt": to_receipt}

    def reply_after_reboot(self, card):
        self.box.reboot(self.feishu, {})
        return self.reply_to_run(to=card)

    def new_run(self, card):
        times = {"receipt": self.answer("/new HOLD", "Sent to", card)["answer"]}
        self.finish_run()
        return times

    def reply_to_terminal(self, mod, words, is_working=False):
        if is_working:
            mod.begin_turn()
        to_receipt = self.until_reaction(self.say(prose(words)))
        mod.end_turn()
        self.box.settle()
        return {"receipt": to_receipt}

    def change_mode(self):
        self.answer("/mode default", "is now in manual mode")
        return self.answer("/mode acceptEdits", "is now in accept edits")

    def enter_plan_mode(self, mod):
        mod.mode = "default"
        mod.report(about="mode")
        return self.answer("/mode plan", "is now in plan mode")

    def fetch(self, path, kind):
        times = self.answer(f"/file {path.name}", f"{kind}_key")
        _, (_, uploaded) = self.feishu.uploads.popitem()
        assert uploaded == path.read_bytes()
        return times

    def redraw(self, card, label):
        """A button that is answered with a card in place of its own."""
        action = self.feishu.action(card, label)
        link, acks = self.feishu.link(), len(self.feishu.link().acks)
        started = time.perf_counter()
        acknowledgement = self.feishu.press(card, action)
        while len(link.acks) == acks and time.perf_counter() < started + 30:
            time.sleep(0.0002)
        to_card = time.perf_counter() - started
        assert "card" in json.loads(base64.b64decode(acknowledgement()["data"]))
        return {"card": to_card}

    def report_answer(self, name, command, expected, to=None):
        self.report(name, partial(self.answer, command, expected, to))

    def begin_session(self, name, size):
        self.box.transcript = self.box.transcript.with_name(f"{name}.jsonl")
        self.history(size)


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


def time_replies(box, runs):
    with FeishuApp() as app:
        bench = ChatBench(box, app, runs)
        card = bench.first_card()
        bench.report("Reply to a run of ours", partial(bench.reply_to_run, to=card))
        bench.report("Unquoted reply to a run of ours", bench.reply_to_run)
        post = {"content": [[{"tag": "text", "text": "HOLD"}, {"tag": "img", "image_key": "i"}]]}
        for name, size in (("2 MB", 2_000_000), ("20 MB", 20_000_000)):
            app.files["i"] = ("image", rng.randbytes(size))
            with_picture = partial(bench.reply_to_run, post, card, message_type="post")
            bench.report(f"Reply with words and a picture of {name}", with_picture)
            assert "Attached: " in box.runs[-1]["prompt"]
        bench.report("/new", partial(bench.new_run, card))
        mod = bench.open_terminal()
        for words in (20, 200, 2000):
            bench.report(f"{words} words to a terminal", partial(bench.reply_to_terminal, mod, words))
            bench.report(f"{words} words into its running turn", partial(bench.reply_to_terminal, mod, words, True))


def time_commands(box, runs):
    subprocess.run(["git", "init", "-q"], cwd=box.project, env=box.env, check=True)
    with FeishuApp() as app:
        bench = ChatBench(box, app, runs)
        card = bench.first_card()
        for command, expected in (
            ("/help", "Just type"),
            ("/unmute", "Cards are on"),
            ("/stop", "No session is working"),
        ):
            bench.report_answer(command, command, expected)
        for name, words in (("10 KB", 1100), ("100 KB", 11_000)):
            (box.project / "new.txt").write_text(text := prose(words).replace(" the ", "\n"))
            append(box.transcript, assistant(tool("Write", file_path=str(box.project / "new.txt"), content=text)))
            bench.report_answer(f"/diff of {name}", "/diff", "+++ b/new.txt", card)
        (box.project / "new.txt").write_text(source := code(100_000))
        box.run(["git", "add", "new.txt"])
        box.run(["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "Add it"])
        for count in (3, 30):
            lines = source.split("\n")
            for number in rng.sample(range(len(lines)), count):
                lines[number] += "  # changed"
            (box.project / "new.txt").write_text("\n".join(lines))
            bench.report_answer(f"/diff of {count} edits in 100 KB", "/diff", "+++ b/new.txt", card)
        bench.report_answer("/mode, to show it", "/mode", "is in manual mode")
        bench.report("/mode, to change a run's", bench.change_mode)
        bench.report("/mode plan, in a terminal", partial(bench.enter_plan_mode, bench.open_terminal()))
        for name, words in (("100 KB", 11_000), ("1 MB", 110_000)):
            count = len(app.cards)
            box.ask(box.request("Write", file_path="/a", content=prose(words)))
            bench.report(f"A page of a {name} request", partial(bench.redraw, app.wait(count + 1), "Next page"))


def time_files(box, runs):
    """Until the message that holds the file. Text is searched for secrets first."""
    text = prose(150_000).replace(" the ", "\n").encode()
    files = [
        ("1 KB of text", "small.txt", "file", text[:1000]),
        ("1 MB of prose", "large.txt", "file", text[:1_000_000]),
        ("1 MB of code", "large.py", "file", code(1_000_000).encode()),
        ("30 MB of a log", "build.log", "file", log_lines(30_000_000).encode()),
        ("a 1 MB picture", "icon.png", "image", b"\x89PNG\r\n\x1a\n\0" + rng.randbytes(1_000_000)),
        ("a 10 MB picture", "chart.png", "image", b"\x89PNG\r\n\x1a\n\0" + rng.randbytes(10_000_000)),
        ("a 30 MB archive", "build.zip", "file", b"PK\3\4\0" + rng.randbytes(30_000_000)),
    ]
    with FeishuApp() as app:
        bench = ChatBench(box, app, runs)
        bench.first_card()
        for name, file_name, kind, content in files:
            (path := box.project / file_name).write_bytes(content)
            bench.report(f"/file, {name}", partial(bench.fetch, path, kind))


def time_sessions(box, runs):
    with FeishuApp() as app:
        bench = ChatBench(box, app, runs)
        for known, count in ((0, 4), (4, 200)):
            for number in range(known, count):
                bench.begin_session(f"closed{number}", 500_000)
                box.fire({**box.turn("Done."), "session_id": f"closed{number}"}, HEADLESS, wait=False)
                box.close_finished()
            box.settle()
            until(lambda count=count: len(list((box.folder / "state" / "sessions").glob("[!.]*"))) == count)
            bench.report_answer(f"/sessions with {count} records", "/sessions", f"closed{count - 1}")
            box.fire({**bench.turn(), "session_id": f"closed{count - 1}", "permission_mode": "default"}, HEADLESS)
            bench.report(
                f"Reply after a reboot, with {count} records", partial(bench.reply_after_reboot, app.cards[-1])
            )


def time_status(box, runs):
    with FeishuApp() as app:
        bench = ChatBench(box, app, runs)
        for known, count in ((0, 4), (4, 40)):
            for number in range(known, count):
                mod = Mod(box, f"s{number}")
                bench.begin_session(mod.session, 500_000)
                mod.end_turn(rng.choice(["Done.", "Shall I go on?"]))
                if number % 2:
                    append(box.transcript, user("go"), *steps(5), assistant(tool("Bash", command="make")))
                    mod.begin_turn()
            box.settle()
            bench.report_answer(f"/status with {count} sessions", "/status", "Refresh")
            bench.report(f"Its Refresh, with {count} sessions", partial(bench.redraw, app.ask("/status"), "Refresh"))


def time_text(box, runs):
    subprocess.run([sys.executable, REPOSITORY / "tests" / "benchmark_text.py"], env=box.env, check=True)


if __name__ == "__main__":
    parts = {"hook": time_hook, "tls": time_tls, "page": time_page, "chat": time_chat}
    parts.update(replies=time_replies, commands=time_commands, files=time_files)
    parts.update(sessions=time_sessions, status=time_status, text=time_text)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=21)
    parser.add_argument("parts", nargs="*", metavar="PART", choices=[[], *parts])
    options = parser.parse_args()
    print(f"Python {sys.version.split()[0]}, median of {options.runs}", flush=True)
    for part in options.parts or parts:
        with tempfile.TemporaryDirectory() as root, Sandbox(Path(root).resolve()) as sandbox:
            parts[part](sandbox, options.runs)
