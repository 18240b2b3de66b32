"""A session's state and transitions.

Hook events, the mod's reports, the owner's words, stops and time are its inputs. It takes them one at a time, and does
all that waits or could fail through its `World`, so that a test can play them in any order.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import claude_notify as core
from claude_notify import Block, Json
from claude_notify_bot.claude.channel import Channel
from claude_notify_bot.claude.launch import Launch, recorded_mode
from claude_notify_bot.claude.usage import Usage
from claude_notify_bot.reply import Fate, Reply, ReplyStage
from claude_notify_bot.stopping import Stop
from claude_notify_bot.wording import say
from claude_notify_bot.world import Sighting, State, World

MAX_QUEUED_REPLIES = 20
RECEIPT_SECONDS = 1.5  # for a reply to enter before we say that it waits
PARTING_SECONDS = 5  # a Claude Code outlives its bridge by moments
TURN_START_SECONDS = 5  # from a prompt's entering to word of its turn
ENTRY_SECONDS = 60  # that an idle session may hold a prompt without word of it


class Session:
    """Only its own methods write to it."""

    def __init__(self, session_id: str, launch: Launch, world: World, *, parent: Session | None = None) -> None:
        self.id, self.launch, self.parent = session_id, launch, parent  # `parent` is what it is a fork of
        self.title = ""  # masked
        self.usage = Usage()
        self.last_card = 0.0  # when one about it was last sent
        self.is_new = False  # it has no transcript yet: a run of ours is to make it
        self.is_narrowed = False  # its run is in another mode than it had
        self.has_ended = self.is_chat_turn = False
        self.turn_ends = 0  # that its hooks have told us of
        self.bridge: Channel | None = None
        self.run: Channel | None = None
        self.fork: Session | None = None
        self.forked_at = 0.0
        self.replies: list[Reply] = []  # queued or handed over, in order
        self._world, self._lock = world, threading.RLock()
        self._prompts: dict[Reply, str] = {}  # of those whose files have been fetched
        self._handed_over: dict[Reply, tuple[Channel, int]] = {}  # to where, and `turn_ends` then
        self._in_turn: set[Channel] = set()
        self.turns = 0  # that its channels have told us of
        self._turn_due_until = self._parting_until = self._last_turn_end = self._last_busy = 0.0
        self._after_turn: State | None = None  # what it is in until its next turn
        self._aborts = 0  # that are under way
        self._is_starting_run = False
        self._awaits_result: tuple[Reply, int] | None = None  # the last to enter our run's turn, and `turn_ends` then
        self._wish: tuple[str, Callable[[], None]] | None = None  # a mode to offer, and what confirms it
        self._remarks: list[str] = []  # for its next card
        self._stop: Stop | None = None

    # What others may read.

    @property
    def transcript(self) -> Path:
        return Path(self.launch.transcript)

    @property
    def name(self) -> str:
        return f"{core.project_name(Path(self.launch.project))} · {self.title or self.id[:8]}"

    @property
    def has_work(self) -> bool:
        """Of ours, which the next server could not take over."""
        return bool(self.replies or self._stop or self._awaits_result or self._turn_due_until)

    def is_in_turn(self, channel: Channel) -> bool:
        return channel in self._in_turn

    def state(self, sighting: Sighting) -> State:
        if sighting.is_in_dialog:
            return State.IN_DIALOG
        if self._in_turn or self._turn_due_until or (sighting.is_in_turn and not self.bridge):
            return State.WORKING
        is_live = bool(self.bridge or self.run or sighting.is_open)
        if self._after_turn and is_live:
            return self._after_turn
        if sighting.is_asking:
            return State.ASKING
        if is_live:
            return State.IDLE
        return State.CLOSED

    def channel(self, sighting: Sighting) -> Channel | None:
        """The way into it now."""
        if self.run and (self.run in self._in_turn or not (self.bridge or sighting.is_open)):
            return self.run
        return self.bridge

    @contextlib.contextmanager
    def _transition(self) -> Iterator[None]:
        with self._lock:
            yield
            self._advance()
            self._world.note_change(self)

    # Inputs from the disk and from hooks.

    def restore(self, title: str, last_card: float, has_ended: bool, is_chat_turn: bool) -> None:
        self.title, self.last_card, self.has_ended, self.is_chat_turn = title, last_card, has_ended, is_chat_turn

    def note_birth(self, title: str) -> None:
        self.title, self.is_new = title, True

    def inherit(self, launch: Launch) -> None:
        """With the environment that the server before us had."""
        with self._transition():
            if self.launch.environment is None:
                self.launch = self.launch._replace(environment=launch.environment, options=launch.options)

    def note_hook(self, launch: Launch, *, is_our_run: bool) -> None:
        """An event that shows how the session runs."""
        with self._transition():
            known = self.launch
            if launch.as_of < known.as_of <= self._world.now():  # it is late
                return
            if is_our_run:  # which has the options that we gave it
                launch = launch._replace(options=known.options, pid=0)
            elif self.run:  # the conversation has gone on elsewhere
                self.run.close()
            if self.bridge:
                launch = launch._replace(mode_is_live=known.mode_is_live)
            if not launch.mode and launch.pid == known.pid:
                recorded = "" if launch.mode_is_live else recorded_mode(self.transcript, known.as_of)
                launch = launch._replace(mode=recorded or known.mode)
            self.launch, self.has_ended, self.is_new = launch, False, False
            self._confirm_wish()

    def note_turn_end(self, *, has_failed: bool) -> None:
        with self._transition():
            self.turn_ends, self._last_turn_end = self.turn_ends + 1, self._world.now()
            self._after_turn, self._turn_due_until = State.FAILED if has_failed else None, 0
            self.is_chat_turn = self.is_chat_turn and self.bridge in self._in_turn  # which will tell of the turn's end

    def note_halt(self) -> None:
        with self._transition():
            self._after_turn = State.HALTED

    def note_waiting_notification(self) -> None:
        with self._transition():
            if self.state(self._world.sight(self)) not in (State.WORKING, State.IN_DIALOG):
                self._after_turn = State.PROMPTING

    def note_exit(self, pid: int) -> None:
        with self._transition():
            self.has_ended = self.has_ended or pid == self.launch.pid

    def note_title(self, title: str) -> None:
        with self._transition():
            self.title = title or self.title

    def note_card(self) -> None:
        with self._transition():
            self.last_card = self._world.now()

    def note_usage(self, usage: Usage) -> None:
        with self._lock:
            known = self.usage
            self.usage = Usage(usage.window or known.window, usage.limits or known.limits, usage.cost or known.cost)

    def note_remark(self, line: str) -> None:
        with self._lock:
            self._remarks = list(dict.fromkeys([*self._remarks, line]))[-5:]

    def take_remarks(self) -> tuple[str, ...]:
        with self._lock:
            remarks, self._remarks = self._remarks, []
            return tuple(remarks)

    # Inputs from the mod, and from our run.

    def note_bridge(self, bridge: Channel, launch: Launch) -> None:
        with self._transition():
            self._drop_bridge()
            self.launch = launch._replace(transcript=self.launch.transcript, folder=self.launch.folder)
            self.bridge, self.has_ended = bridge, False
            if self.run:
                self._yield_to_terminal(self.run)

    def _yield_to_terminal(self, run: Channel) -> None:
        """A terminal never learns what a run adds after it has opened, so the conversation would split."""
        if self._awaits_result:
            (reply, _), self._awaits_result = self._awaits_result, None
            reply.voice.conclude(say(reply.lang, "taken_over", self.name))
            self._abort(run, reply.lang)
            if self.bridge:
                self.bridge.show(say(reply.lang, "took_over"))
        run.takes_prompts = False
        if run not in self._in_turn:
            run.close()

    def _drop_bridge(self) -> None:
        if self.bridge:
            self._in_turn.discard(self.bridge)
            self.bridge, self.is_chat_turn, self._turn_due_until, self._after_turn = None, False, 0, None
            self._parting_until = self._world.now() + PARTING_SECONDS

    def note_gone(self, channel: Channel) -> None:
        """It has ended, or has another conversation. The replies that it was handed get their own answers."""
        with self._transition():
            if channel is self.bridge:
                self._drop_bridge()
            if channel is self.run:
                self._in_turn.discard(channel)
                self.run, self._turn_due_until = None, 0

    def note_turn(self, channel: Channel, *, is_running: bool) -> None:
        with self._transition():
            if channel not in (self.bridge, self.run) or is_running == (channel in self._in_turn):
                return
            if is_running:
                self._in_turn.add(channel)
                self.turns, self._turn_due_until, self._after_turn = self.turns + 1, 0, None
            else:
                self._in_turn.discard(channel)
                self.is_chat_turn = bool(self._handed_over)

    def note_mode(self, channel: Channel, mode: str, when: float) -> None:
        with self._transition():
            if channel in (self.bridge, self.run):
                self.launch = self.launch._replace(mode=mode, mode_is_live=True, as_of=when)
                self._confirm_wish()

    def wish_for_mode(self, mode: str, confirm: Callable[[], None]) -> None:
        """Its terminal changes to that mode only with an approval."""
        with self._transition():
            self._wish = mode, confirm

    @property
    def wished_modes(self) -> tuple[str, ...]:
        return self._wish[:1] if self._wish else ()

    def _confirm_wish(self) -> None:
        if self._wish and self._wish[0] == self.launch.mode.replace("manual", "default"):
            (_, confirm), self._wish = self._wish, None
            confirm()

    def lose_sight_of_mode(self) -> None:
        """Its terminal goes on where we cannot see a Shift+Tab."""
        with self._transition():
            self.launch = self.launch._replace(mode_is_live=False)

    def note_model(self, model: str) -> None:
        """A run's choice lasts only as long as that run, so the next one is started with it. The last counts."""
        with self._transition():
            if self.launch.options is not None:
                self.launch = self.launch._replace(options=[*self.launch.options, "--model", model])

    def note_no_run(self, reply: Reply, line: str, blocks: Iterable[Block] = ()) -> None:
        """None could be started for it. A terminal may have opened meanwhile, and taken it."""
        with self._transition():
            self._is_starting_run = False
            if reply in self.replies and reply.stage is ReplyStage.QUEUED and not self.bridge:
                reply.end(line, blocks)

    def note_run(self, run: Channel, launch: Launch) -> None:
        """It listens, and was started as `launch` says."""
        with self._transition():
            self._is_starting_run = False
            if self.bridge or self.launch.as_of > launch.as_of:  # it has gone on elsewhere meanwhile
                run.close()
            else:
                self.is_narrowed = launch.mode != (self.launch.mode or "default")
                self.run, self.launch = run, launch._replace(mode_is_live=True, pid=0, is_attended=False)
                if self.parent and self.is_new:
                    self.forked_at = self._world.now()

    def note_result(self, run: Channel, result: Json) -> None:
        with self._transition():
            self.is_new = self.is_new and not self.transcript.exists()
            if self._awaits_result and run is self.run:
                (reply, turn_ends), self._awaits_result = self._awaits_result, None
                if self._stop:
                    reply.voice.conclude_quietly()
                else:
                    self._world.report_run(self, reply, result, turn_ends)
            if not run.takes_prompts:
                run.close()
            self.note_turn(run, is_running=False)

    # Inputs from the owner, and what comes of them.

    def receive(self, reply: Reply) -> None:
        with self._transition():
            if len(self.replies) >= MAX_QUEUED_REPLIES:
                reply.refuse(say(reply.lang, "too_many", len(self.replies)))
            elif reply.queue(self.id):
                self.replies.append(reply)
                self._world.fetch(self, reply)

    def note_prompt(self, reply: Reply, prompt: str) -> None:
        with self._transition():
            self._prompts[reply] = prompt

    def note_words_from_chat(self, turn_ends: int) -> None:
        """Whoever answers a dialog in words expects the turn's answer, if that turn has not ended since."""
        with self._transition():
            self.is_chat_turn = self.is_chat_turn or turn_ends == self.turn_ends

    def note_fate(self, reply: Reply, fate: Fate, why: str = "") -> None:
        with self._transition():
            if reply not in self._handed_over:  # it was given up for lost
                return
            channel, turn_ends = self._handed_over.pop(reply)
            if fate is Fate.ENTERED and reply.enter():
                self._note_entry(reply, channel, turn_ends)
                return
            self.is_chat_turn = self.is_chat_turn and bool(self._in_turn or self._handed_over)
            if fate is Fate.DONE:
                reply.enter()
            elif fate is Fate.LOST:
                reply.end(why)
            elif fate is Fate.DECLINED:
                reply.refuse(why)
            elif fate is Fate.MOVED and not self._stop:
                reply.queue(self.id)
                self.note_gone(channel)
            else:
                reply.refuse(say(reply.lang, "dropped_by_stop"))

    def _note_entry(self, reply: Reply, channel: Channel, turn_ends: int) -> None:
        if channel in (self.bridge, self.run):
            self.is_chat_turn = True
            if channel not in self._in_turn:
                self._turn_due_until = self._world.now() + TURN_START_SECONDS
        if self._stop:
            self._stop.look_again()
        self._world.acknowledge(self, channel, reply, is_late=turn_ends != self.turn_ends or self._stop is not None)
        if channel is not self.run:
            reply.voice.conclude_quietly()
            return
        if self._awaits_result:
            self._awaits_result[0].voice.conclude_quietly()
        self._awaits_result = reply, self.turn_ends

    def stop(self, lang: str, tell: Callable[[str], None]) -> None:
        """Drop its replies and end its turn, with what the turn has started. `tell` gets what came of that."""
        with self._transition():
            had_replies = bool(self.replies)
            for reply in self.replies:
                reply.withdraw(say(reply.lang, "dropped_by_stop"))
            if fork := self._current_fork():
                fork.stop(lang, tell)
                return
            self._stop = self._stop or Stop(lang, self._world.now())
            self._stop.ask(tell, has_met_work=had_replies)

    def note_aborted(self, error: str) -> None:
        with self._transition():
            self._aborts -= 1
            if self._stop:
                self._stop.note_error(error)

    def _abort(self, channel: Channel, lang: str) -> None:
        self._aborts += 1
        self._world.abort(self, channel, lang)

    def tick(self) -> None:
        with self._transition():
            now = self._world.now()
            if 0 < self._turn_due_until < now:  # no turn came of it
                self._turn_due_until, self.is_chat_turn = 0, bool(self._in_turn or self._handed_over)
            self._give_up_lost_prompts(now)
            for reply in self.replies:
                # A turn outlasts its card by moments.
                has_waited = now > max(reply.received, self._last_turn_end) + RECEIPT_SECONDS
                if reply.stage is ReplyStage.QUEUED and now > reply.received + core.DAY:
                    reply.refuse(say(reply.lang, "still_busy"))
                elif has_waited and not reply.voice.has_spoken and self._is_held_up(reply):
                    steers = reply in self._handed_over and self._handed_over[reply][0].steers and self._in_turn
                    reply.voice.tell(say(reply.lang, "steering" if steers else "queued", self.name))

    def _give_up_lost_prompts(self, now: float) -> None:
        """Or one lost report would hold up every later reply, and every /stop."""
        prompts = [reply for reply in self._handed_over if not reply.errand]
        if not prompts or self.state(self._world.sight(self)) in (State.WORKING, State.IN_DIALOG):
            self._last_busy = now
        for reply in prompts:
            if now > max(self._last_busy, reply.received) + ENTRY_SECONDS:
                self.note_fate(reply, Fate.LOST, say(reply.lang, "bridge_lost"))

    def _is_held_up(self, reply: Reply) -> bool:
        if reply.stage is ReplyStage.HANDED_OVER:
            return not reply.errand
        return reply in self._prompts and not self._is_starting_run

    def give_up(self) -> None:
        """The server is being stopped."""
        with self._transition():
            for reply in [*self.replies, *(self._awaits_result or ())[:1]]:
                reply.voice.say_last_words()
            self.replies, self._awaits_result = [], None
            if self.bridge:
                self.lose_sight_of_mode()

    # What follows from each input.

    def _advance(self) -> None:
        self.replies = [each for each in self.replies if each.stage in (ReplyStage.QUEUED, ReplyStage.HANDED_OVER)]
        self._prompts = {reply: prompt for reply, prompt in self._prompts.items() if reply in self.replies}
        if self._stop:
            self._advance_stop(self._stop)
        for reply in [each for each in self.replies if each.stage is ReplyStage.QUEUED]:
            if self._stop or reply not in self._prompts or not self._take_further(reply):
                break

    def _current_fork(self) -> Session | None:
        """Its fork, unless the conversation has gone on without it."""
        fork = self.fork
        if not fork or self.bridge:
            return None
        if not fork.forked_at:  # its run is starting, or could not
            return fork if fork.replies or fork._is_starting_run else None
        if self.launch.as_of > fork.forked_at or self._world.has_prompt_since(self, fork.forked_at):
            return None
        return fork

    def _may_follow(self, reply: Reply, channel: Channel | None, state: State) -> bool:
        """Whether it may go now, after those that have been handed over and have not entered yet."""
        if reply.errand and not reply.errand.waits_for_idle and channel and channel.takes_prompts:
            return True
        if state is State.IN_DIALOG:
            return False
        if not self._handed_over and state is not State.WORKING:
            return True
        if reply.errand or not (channel and channel.steers and channel.takes_prompts):
            return False
        return all(where is channel and not each.errand for each, (where, _) in self._handed_over.items())

    def _pass_to(self, fork: Session, reply: Reply) -> bool:
        self.replies.remove(reply)
        fork.receive(reply)
        return True

    def _take_further(self, reply: Reply) -> bool:
        """Whether it has left the queue, so that the next may follow."""
        if fork := self._current_fork():
            return self._pass_to(fork, reply)
        sighting = self._world.sight(self)
        channel = self.channel(sighting)
        if not self._may_follow(reply, channel, self.state(sighting)):
            return False
        if not reply.owner.current():
            return reply.refuse(say(reply.lang, "revoked"))
        if channel and channel.takes_prompts:
            if reply.hand_over():
                self._handed_over[reply] = channel, self.turn_ends
                self.is_chat_turn = self.is_chat_turn or not reply.errand or reply.errand.waits_for_idle
                if channel is self.run:  # which goes on without us
                    pick_up = core.resume_command(self.id, self.launch.folder)
                    reply.voice.if_we_die(say(reply.lang, "out_of_sight", pick_up))
                self._world.hand_over(self, channel, reply, self._prompts[reply])
            return True
        if self._is_starting_run or (sighting.is_open and self._world.now() < self._parting_until):
            return False
        if sighting.is_open:
            self.fork = self._world.fork(self)
            return self._pass_to(self.fork, reply)
        self._is_starting_run = True
        self._world.start_run(self, reply)
        return False

    def _advance_stop(self, stop: Stop) -> None:
        sighting = self._world.sight(self)
        channel, is_busy = self.channel(sighting), sighting.is_busy or sighting.is_in_dialog
        if stop.must_look and not self._turn_due_until:
            in_turn = [each for each in (self.run, self.bridge) if each and each in self._in_turn]
            stop.note_work(in_turn or ([channel] if channel and is_busy else []))
        if not self._aborts and (working := stop.next_channel()):
            self._abort(working, stop.lang)
        if self._aborts or stop.must_look or self._handed_over:
            stop.warn_if_slow(self.name, self._world.now())
        else:
            self._stop = None
            stop.conclude(self.name, is_out_of_reach=is_busy and not channel and sighting.is_open)
