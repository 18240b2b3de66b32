"""Memory and idle cost under load, and that nothing grows over 10,000 events. Needs Linux.

python3 tests/benchmark_load.py [held] [waiting] [idle] [soak]
"""

import contextlib
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path

from fake_app import FeishuApp
from fake_mod import Mod
from sandbox import HEADLESS, REPOSITORY, Desk, Sandbox
from stand_in import until
from transcripts import append, user


def proc_field(path, field):
    with contextlib.suppress(OSError, TypeError):
        return int(re.search(rf"^{field}:\s*(\d+)", Path(path).read_text(), re.M)[1])
    return 0


def megabytes(pids, field="Pss"):
    return sum(proc_field(f"/proc/{pid}/smaps_rollup", field) for pid in pids) * 1024 / 1e6


def cpu_seconds(pids):
    ticks = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13] for pid in pids)
    return sum(int(each) for pair in ticks for each in pair) / os.sysconf("SC_CLK_TCK")


def wake_ups(pids):
    threads = [thread for pid in pids for thread in Path(f"/proc/{pid}/task").glob("*/status")]
    return sum(proc_field(thread, "voluntary_ctxt_switches") for thread in threads)


def report(box, name):
    time.sleep(2)
    pids = box.processes()
    before = cpu_seconds(pids)
    time.sleep(10)
    share = (cpu_seconds(pids) - before) * 10
    print(f"{name}: {len(pids)} processes, {megabytes(pids):.0f} MB (PSS), {share:.1f}% of a core", flush=True)


def held(box, app):
    for number in range(40):
        box.transcript = box.transcript.with_name(f"{number}.jsonl")
        box.fire(box.turn() | {"session_id": str(number)}, Desk(box).env)
    assert len(box.outbox) == 40
    report(box, "40 held cards")


def waiting(box, app):
    desk = Desk(box)
    desk.last_key(999)
    desk.status("waiting")
    append(box.transcript, user("go"))
    for number in range(200):
        box.ask(box.request(command=f"job {number}"), desk.env)
        if number % 10 == 9:  # all at once, they would starve the server, and some would give up on it
            box.requests_wait(number + 1)
    app.wait(200, 120)
    report(box, "200 waiting requests")
    assert box.status()["waiting"] == 200, box.log


def idle(box, app):
    for number in range(199):
        box.transcript = box.transcript.with_name(f"{number}.jsonl")
        box.fire(box.turn("Shall I go on?") | {"session_id": str(number)}, HEADLESS)
        box.close_finished()
    Mod(box).end_turn("Shall I go on?")
    app.wait(200)
    until(lambda: len(list(box.folder.glob("state/sessions/[!.]*"))) == 200)
    time.sleep(6)
    server, bridge = [box.status()["pid"]], box.processes("--bridge")
    before = wake_ups(server), wake_ups(bridge)
    time.sleep(60)
    memory = megabytes(server, "Rss")
    print(f"Idle server, 200 sessions: {memory:.0f} MB (RSS), {wake_ups(server) - before[0]} wake-ups in 60 s")
    print(f"Idle bridge: {megabytes(bridge):.1f} MB (PSS), {wake_ups(bridge) - before[1]} wake-ups in 60 s", flush=True)


def one_event(box, app, rng):
    box.transcript = box.transcript.with_name(f"{rng.randrange(300)}.jsonl")
    session = {"session_id": box.transcript.stem}
    kind, count = rng.randrange(10), len(app.cards)
    if kind == 0:
        hook = box.ask(box.request(command=f"make {rng.random()}") | session)
        card = until(lambda: [card for card in app.cards[count:] if "Deny" in card.buttons])[0]
        app.click(card, rng.choice(["Approve", "Deny"]))
        hook.wait()
    elif kind == 1:
        app.say(rng.choice(["/status", "/help", "/stop", "/sessions", "/mode", "hello"]))
    else:
        events = [
            box.turn(rng.choice(["Done.", "Shall I go on?", "word " * 2000 + "\n\nShall I go on?"])),
            box.event("StopFailure", error=str(rng.random())),
            box.event("Notification", notification_type="idle_prompt"),
            box.event("SessionEnd", reason="other"),
        ]
        box.fire(rng.choices(events, [5, 1, 1, 1])[0] | session, HEADLESS, wait=False)
    box.close_finished()


def soak(box, app):
    rng = random.Random()
    box.use_client(REPOSITORY / "tests" / "fake_claude.py")
    box.tune(RUN_IDLE_SECONDS=0.1)
    box.fire(box.turn())
    pid = box.status()["pid"]
    for number in range(1, 10_001):
        one_event(box, app, rng)
        if number % 2000 == 0:
            until(lambda: not box.outbox and not box.processes("bin/claude"))
            box.settle()
            threads, descriptors = (len(os.listdir(f"/proc/{pid}/{name}")) for name in ("task", "fd"))
            memory = megabytes([pid], "Rss")
            print(f"{number:,} events: {memory:.0f} MB (RSS), {threads} threads, {descriptors} descriptors", flush=True)


if __name__ == "__main__":
    for part in (held, waiting, idle, soak):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with (
                tempfile.TemporaryDirectory() as root,
                FeishuApp() as stand_in,
                Sandbox(Path(root).resolve()) as sandbox,
            ):
                stand_in.limits_rate = False
                sandbox.install()
                sandbox.configure(**stand_in.settings, NOTIFY_LANG="en")
                part(sandbox, stand_in)
