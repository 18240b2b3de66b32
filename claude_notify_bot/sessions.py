"""Every session that we know, its record on disk, and which bridge has it open."""

from __future__ import annotations

import threading
import time
import uuid
from pathlib import Path

import claude_notify as core
from claude_notify import Deadline, HookEvent, Json, mapping, open_clients, string
from claude_notify_bot.claude.bridge import Bridge
from claude_notify_bot.claude.launch import Launch
from claude_notify_bot.claude.transcripts import likely_transcript
from claude_notify_bot.claude.usage import Usage
from claude_notify_bot.owner import Owner
from claude_notify_bot.session import Session
from claude_notify_bot.world import World

MAX_SESSIONS = 200
RECORDS = core.STATE / "sessions"
RECORD_FORMAT = 1


def record_of(session: Session) -> Json:
    """No key, and no environment."""
    own = {"id": session.id, "title": session.title, "last_card": session.last_card, "has_ended": session.has_ended}
    own["is_chat_turn"] = session.is_chat_turn
    return {"format": RECORD_FORMAT, **own, **session.launch.record()}


def session_from(record: Json, world: World) -> Session | None:
    """None if the record is damaged."""
    session_id, launch = core.plain_session_id(record.get("id")), Launch.from_record(record)
    if not (session_id and launch):
        return None
    session = Session(session_id, launch, world)
    title, last_card = string(record.get("title")), core.number(record.get("last_card"))
    session.restore(title, last_card, bool(record.get("has_ended")), bool(record.get("is_chat_turn")))
    return session


class Sessions:
    def __init__(self, world: World) -> None:
        self._world = world
        self._by_id: dict[str, Session] = {}  # the latest last
        self._bridges: dict[int, Bridge] = {}  # by the process id of their Claude Code
        self._stored: dict[str, Json] = {}
        self._lock = threading.RLock()
        self._reporting = threading.RLock()
        self.expect_bridges()
        records = [core.read_state(path) for path in RECORDS.glob("[!.]*") if core.age(path) < core.CARD_SECONDS]
        for record in sorted(records, key=lambda record: core.number(record.get("as_of")))[-MAX_SESSIONS:]:
            if session := session_from(record, world):
                self._by_id[session.id], self._stored[session.id] = session, record

    def all(self) -> list[Session]:
        with self._lock:
            return list(self._by_id.values())

    def of_owner(self, owner: Owner) -> list[Session]:
        app = core.fingerprint(owner.app)
        return [session for session in self.all() if session.launch.app == app]

    def find(self, session_id: str, owner: Owner | None = None) -> Session | None:
        session = self._by_id.get(session_id)
        if session and owner and session.launch.app != core.fingerprint(owner.app):
            return None
        return session

    def add(self, session_id: str, launch: Launch, parent: Session | None = None) -> Session:
        """The session of that id, which is made if it is new."""
        with self._lock:
            session = self._by_id.pop(session_id, None) or Session(session_id, launch, self._world, parent=parent)
            self._by_id[session_id] = session
            if len(self._by_id) > MAX_SESSIONS:
                self._forget(next(iter(self._unused()), session))
            return session

    def _unused(self) -> list[Session]:
        return [each for each in self._by_id.values() if not (each.bridge or each.run or each.has_work)]

    def _forget(self, session: Session) -> None:
        del self._by_id[session.id]
        self._stored.pop(session.id, None)
        core.remove(RECORDS / core.digest(session.id))

    def tidy(self) -> None:
        with self._lock:
            for session in self._unused():
                if max(session.launch.as_of, session.last_card) < time.time() - core.CARD_SECONDS:
                    self._forget(session)
        core.prune(RECORDS, core.CARD_SECONDS, 2 * MAX_SESSIONS)

    def add_new(self, launch: Launch, title: str, parent: Session | None = None) -> Session:
        """One that a run of ours is to make."""
        session_id = str(uuid.uuid4())
        transcript = str(Path(launch.transcript).with_name(f"{session_id}.jsonl"))
        session = self.add(session_id, launch._replace(transcript=transcript, pid=0, is_attended=False), parent)
        session.note_birth(title)
        return session

    def store(self, session: Session) -> None:
        record = record_of(session)
        if session.launch.app and not session.is_new and record != self._stored.get(session.id):
            self._stored[session.id] = record
            core.write_state(RECORDS / core.digest(session.id), record)

    def note_event(self, event: HookEvent, umask: int) -> Session:
        launch = Launch.of(event, umask)
        session = self.add(event.session, launch)
        # Neither of the first two tells of a new turn, and by now the process may be too far gone to show its options.
        if event.name == "SessionEnd":
            if not event.from_chat:
                session.note_exit(event.pid)
        elif event.field("notification_type") in ("", *core.WAITING_NOTIFICATIONS):
            session.note_hook(launch, is_our_run=event.from_chat)
        if window := core.number(mapping(event.fields.get("context_window")).get("context_window_size")):
            session.note_usage(session.usage._replace(window=window))
        if event.field("notification_type") in core.WAITING_NOTIFICATIONS:
            session.note_waiting_notification()
        return session

    # Bridges.

    def expect_bridges(self) -> None:
        self._patience = Deadline(time.time() + core.RECONNECT_SECONDS + 1)

    def bridges_are_due(self) -> bool:
        """A server that has only just started has not been found by the open terminals yet."""
        if not self._patience.left():
            return False
        known = [bridge.event.pid for bridge in self.bridges() if self.find(bridge.conversation)]
        return any(record["pid"] not in known for record in open_clients() if record.get("entrypoint") == "cli")

    def bridges(self) -> list[Bridge]:
        return list(self._bridges.values())

    def add_bridge(self, bridge: Bridge) -> None:
        with self._reporting:
            if earlier := self._bridges.get(bridge.event.pid):  # the plugin was reloaded
                self.remove_bridge(earlier)
            self._bridges[bridge.event.pid] = bridge

    def remove_bridge(self, bridge: Bridge) -> None:
        with self._reporting:
            if self._bridges.get(bridge.event.pid) is bridge:
                del self._bridges[bridge.event.pid]
            self._detach(bridge)
        bridge.note_end()

    def _detach(self, bridge: Bridge) -> None:
        if session := self.find(bridge.conversation):
            session.note_gone(bridge)
            for other in self.bridges():
                if other is not bridge and other.conversation == session.id:
                    other.send({"do": "report"})

    def _attach(self, bridge: Bridge, report: HookEvent) -> Session:
        fields = {**report.fields, "transcript_path": str(likely_transcript(report.field("cwd"), report.session))}
        event = bridge.event._replace(fields=fields, settings=bridge.event.settings.reread(), fired=report.fired)
        launch = Launch.of(event, bridge.umask)._replace(
            is_attended=True, mode_is_live=bool(event.field("permission_mode"))
        )
        session = self.add(report.session, launch)
        session.note_bridge(bridge, launch)
        return session

    def note_report(self, report: HookEvent) -> Session | None:
        """Each of a mod's reports holds its whole state, and may answer an order."""
        with self._reporting:
            if not (bridge := self._bridges.get(report.pid)) or not report.session:
                return None
            if bridge.conversation != report.session:
                self._detach(bridge)
                bridge.conversation = report.session
            session = self.find(report.session)
            # Of two terminals that have one session open, replies go to the one that had the last turn.
            has_taken_over = session and session.bridge is not bridge and report.field("about") == "turn.start"
            if not (session and session.bridge) or has_taken_over:
                session = self._attach(bridge, report)
        if mode := report.field("permission_mode"):
            bridge.steers = True  # clients that lack the one lack the other
            session.note_mode(bridge, mode, report.fired)
        session.note_usage(Usage.of_report(mapping(report.fields.get("usage"))))
        if report.field("about") == "interrupt" and report.field("reason") == "stop":
            session.note_halt()
        session.note_turn(bridge, is_running=bool(report.fields.get("turn_id")))
        bridge.note_answer(report.field("id"), mapping(report.fields.get("answer")))
        return session
