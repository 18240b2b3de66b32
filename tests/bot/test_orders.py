"""Sessions are played through random orders of their inputs, with no socket and no sleep, against a ledger."""

import json
import os
import random
import time
from types import SimpleNamespace

from claude_notify_bot.claude.launch import MODES, Launch, mode_for_run
from claude_notify_bot.feishu.messages import Incoming
from claude_notify_bot.reply import Fate, Reply
from claude_notify_bot.session import Session
from claude_notify_bot.sessions import record_of, session_from
from claude_notify_bot.world import Sighting

LIMITS = ["--disallowedTools", "Bash"]


class Message:
    """The voice of one reply, and the ledger's entry for it."""

    def __init__(self, number):
        self.number, self.session, self.has_spoken = number, "", False
        self.last_words, self.conclusions, self.runs, self.is_recalled = "", [], 0, False

    def if_we_die(self, line):
        self.last_words = line

    def tell(self, line):
        self.has_spoken = True

    def conclude(self, line, *blocks):
        self.conclusions.append(line)
        self.last_words = ""

    def conclude_quietly(self):
        self.last_words = ""


class Client:
    """A terminal's Claude Code or a run's. What it has been handed enters in order, whenever it pleases."""

    def __init__(self, steers):
        self.takes_prompts, self.steers, self.is_in_turn, self.handed = True, steers, False, []

    def show(self, line):
        pass

    def close(self):
        self.takes_prompts = False


class Game:
    def __init__(self, rng):
        self.rng, self.clock, self.mode = rng, time.time(), rng.choice(MODES)
        self.messages, self.replies, self.jobs, self.ran = [], [], [], []
        self.terminal, self.has_dialog, self.runs, self.dead_line = None, False, [], -1
        launch = Launch("/", "/none.jsonl", {}, "claude", LIMITS, self.mode, 0, self.clock, 0, True, "/", "app")
        self.session = Session("s", launch, self)

    # The session's world. What would wait becomes a job, which is done at some later time.

    def now(self):
        return self.clock

    def sight(self, session):
        is_in_turn = bool(self.terminal and self.terminal.is_in_turn)
        return Sighting(bool(self.terminal), is_in_turn, is_in_turn, self.has_dialog)

    def has_prompt_since(self, session, when):
        return False

    def note_change(self, session):
        self.record = json.dumps(record_of(session))

    def fetch(self, session, reply):
        self.jobs.append(lambda: session.note_prompt(reply, reply.text))

    def start_run(self, session, reply):
        launch = session.launch._replace(mode=mode_for_run(session.launch, forks=False))
        assert MODES.index(launch.mode) <= MODES.index(self.mode)
        assert launch.options == LIMITS
        assert not self.terminal

        def started():
            if self.rng.random() < 0.1:
                session.note_no_run(reply, "Not run: it could not start")
            else:
                self.runs.append(run := Client(self.rng.random() < 0.5))
                session.note_run(run, launch)

        self.jobs.append(started)

    def hand_over(self, session, channel, reply, prompt):
        assert not self.has_dialog
        assert channel.steers or not (channel.is_in_turn and session.is_in_turn(channel))
        channel.handed.append(reply)

    def acknowledge(self, session, channel, reply, *, is_late):
        pass

    def report_run(self, session, reply, result, turn_ends):
        reply.voice.conclude_quietly()

    def abort(self, session, channel, lang):
        def aborted():
            self.end_turn(channel)
            session.note_aborted("")

        self.jobs.append(aborted)

    def fork(self, session):
        return SimpleNamespace(
            forked_at=0, receive=lambda reply: reply.refuse("forked"), stop=lambda lang, tell: tell("the fork's")
        )

    # Moves.

    def clients(self):
        return [client for client in [self.terminal, *self.runs] if client]

    def write(self):
        self.messages.append(voice := Message(len(self.messages)))
        owner = SimpleNamespace(settings=SimpleNamespace(lang="en"), current=lambda: True)
        self.replies.append(reply := Reply(Incoming(str(voice.number), "words", [], True, [], 0), owner, voice))
        reply.received = self.clock
        self.session.receive(reply)

    def recall(self):
        if self.replies and (reply := self.rng.choice(self.replies[-3:])).withdraw():
            reply.voice.is_recalled = True

    def stop(self):
        last = len(self.messages) - 1

        def tell(line):
            if line.startswith("Stopped"):
                self.dead_line = max(self.dead_line, last)
                assert not any(client.is_in_turn and client.turn_of <= last for client in self.clients())

        self.session.stop("en", tell)

    def do_a_job(self):
        if self.jobs:
            self.jobs.pop(self.rng.randrange(len(self.jobs)))()

    def take_a_prompt(self):
        ready = [client for client in self.clients() if client.handed and (client.steers or not client.is_in_turn)]
        if not ready or self.has_dialog:
            return
        reply = (client := self.rng.choice(ready)).handed.pop(0)
        if self.rng.random() < 0.1:
            self.session.note_fate(reply, self.rng.choice([Fate.DECLINED, Fate.CANCELLED]), "declined")
            return
        assert reply.voice.number > self.dead_line
        reply.voice.runs += 1
        self.ran.append(reply.voice.number)
        client.is_in_turn, client.turn_of = True, reply.voice.number
        news = [
            lambda: self.session.note_turn(client, is_running=True),
            lambda: self.session.note_fate(reply, Fate.ENTERED),
        ]
        self.rng.shuffle(news)
        for tell in news:
            tell()

    def end_turn(self, client=None):
        if (client := client or self.rng.choice([*self.clients(), None])) and client.is_in_turn:
            client.is_in_turn = self.has_dialog = False
            self.session.note_turn_end(has_failed=self.rng.random() < 0.2)
            self.session.note_result(client, {})

    def type_at_the_desk(self):
        if self.terminal and not self.terminal.is_in_turn:
            self.terminal.is_in_turn, self.terminal.turn_of = True, len(self.messages)
            self.session.note_turn(self.terminal, is_running=True)

    def toggle_dialog(self):
        self.has_dialog = bool(self.terminal and self.terminal.is_in_turn) and not self.has_dialog

    def change_mode(self):
        if self.terminal:
            self.mode = self.rng.choice(MODES)
            self.session.note_mode(self.terminal, self.mode, self.clock)

    def open_terminal(self):
        if not self.terminal:
            self.terminal = Client(self.rng.random() < 0.5)
            self.session.note_bridge(self.terminal, self.session.launch._replace(mode=self.mode, as_of=self.clock))

    def lose(self, client=None):
        if client := client or self.rng.choice([*self.clients(), None]):
            if client is self.terminal:
                self.terminal, self.has_dialog = None, False
            else:
                self.runs.remove(client)
                self.session.note_result(client, {})
            self.session.note_gone(client)
            for reply in client.handed:
                self.session.note_fate(reply, Fate.LOST, "lost")

    def restart(self):
        """Only what is on disk remains: the session's record, and each message's last words."""
        for message in self.messages:
            if message.last_words:
                message.conclude(message.last_words)
        self.note_change(self.session)
        self.session, self.jobs, self.runs, self.replies = session_from(json.loads(self.record), self), [], [], []
        if self.terminal:
            self.terminal, self.has_dialog = None, False
            self.open_terminal()

    def wait(self):
        self.clock += self.rng.choice([0.1, 2, 6])
        for run in [run for run in self.runs if not (run.takes_prompts or run.is_in_turn or run.handed)]:
            self.lose(run)
        self.session.tick()

    def play(self):
        often = [self.write, self.do_a_job, self.do_a_job, self.take_a_prompt, self.end_turn, self.wait]
        seldom = [self.stop, self.recall, self.type_at_the_desk, self.toggle_dialog, self.change_mode]
        for _ in range(60):
            self.clock += 0.001
            self.rng.choice([*often * 4, *seldom * 2, self.open_terminal, self.lose, self.restart])()
        for _ in range(200):
            if not self.session.has_work:
                break
            for move in (self.do_a_job, self.take_a_prompt, self.end_turn, self.wait):
                move()


def test_each_message_runs_once_and_in_order_or_its_writer_is_told_and_nothing_runs_after_stopped():
    ran = told = stopped = 0
    for number in range(3000):
        game = Game(random.Random(f"{os.environ.get('TEST_SEED', '1')} {number}"))
        game.play()
        assert not game.session.has_work, number
        assert game.ran == sorted(set(game.ran)), number
        for message in game.messages:
            assert message.runs + message.is_recalled == 1 or message.conclusions, number
            assert not (message.runs and message.is_recalled), number
            assert not (message.runs and any(line.startswith("Not run") for line in message.conclusions)), number
            assert len(message.conclusions) <= 1, number
        ran, stopped = ran + len(game.ran), stopped + (game.dead_line >= 0)
        told += sum(bool(message.conclusions) for message in game.messages)
    assert min(ran, told, stopped) > 1000
