"""Every session that we know."""

from __future__ import annotations

import threading
import time

import claude_notify as core
from callback_server import wait_until
from claude_notify import Deadline, HookEvent, Outbox, Settings, mapping
from claude_notify_bot.claude.bridge import Bridge
from claude_notify_bot.claude.clients import likely_transcript, open_clients
from claude_notify_bot.claude.launch import Launch, recorded_mode
from claude_notify_bot.owner import Owner
from claude_notify_bot.session import Session

MAX_SESSIONS = 200
PARTING_SECONDS = 5


class Sessions:
    """Every session that has spoken since the server started, the latest last."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._by_id: dict[str, Session] = {}
        self._bridges: dict[int, Bridge] = {}  # by the process id of their Claude Code
        self._lock = threading.RLock()
        self._patience = Deadline(time.time() + core.RECONNECT_SECONDS + 1)

    def await_bridges(self) -> None:
        """A server that has only just started has not been found by the open terminals yet."""

        def all_are_known() -> bool:
            known = [bridge.event.client.pid for bridge in self.bridges() if self.find(bridge.session)]
            return all(record["pid"] in known for record in open_clients() if record.get("entrypoint") == "cli")

        if seconds := self._patience.left():
            wait_until(all_are_known, seconds)

    def all(self) -> list[Session]:
        with self._lock:
            return list(self._by_id.values())

    def of_owner(self, owner: Owner) -> list[Session]:
        return [session for session in self.all() if owner.has(session.settings.app)]

    def find(self, session_id: str) -> Session | None:
        return self._by_id.get(session_id)

    def bridges(self) -> list[Bridge]:
        with self._lock:
            return list(self._bridges.values())

    def add(self, session_id: str, launch: Launch, settings: Settings) -> Session:
        """The session of that id, which is made if it is new."""
        with self._lock:
            session = self._by_id.pop(session_id, None) or Session(session_id, launch, settings, self._outbox)
            self._by_id[session_id] = session
            if len(self._by_id) > MAX_SESSIONS:
                unused = (each for each in self._by_id.values() if not (each.channel or each.replies))
                del self._by_id[next(unused, session).id]
            return session

    def note_event(self, event: HookEvent, umask: int) -> Session:
        launch = Launch.of(event, umask)
        session = self.add(event.session, launch, event.settings)
        known = session.launch
        is_late = launch.as_of < known.as_of <= time.time()
        if event.name == "SessionEnd" or event.field("notification_type") not in ("", *core.WAITING_NOTIFICATIONS):
            # These tell of no new turn, and by now the process may be too far gone to show its options.
            if event.name == "SessionEnd" and not event.from_chat and launch.pid == known.pid:
                session.has_ended = True
                session.is_attended = event.is_attended
            return session
        if event.name in ("Stop", "StopFailure"):
            session.last_turn_end = time.time()
            session.title = ""
        if is_late:
            return session
        if event.from_chat:  # our own run, which has the options that we gave it
            launch = launch._replace(options=known.options, pid=0)
        elif session.run:  # the conversation has gone on elsewhere
            session.run.close()
        if session.bridge:
            launch = launch._replace(mode_is_live=session.bridge.has_mode)
        if not launch.mode and launch.pid == known.pid:
            recorded = "" if launch.mode_is_live else recorded_mode(session.transcript, known.as_of)
            launch = launch._replace(mode=recorded or known.mode)
        session.launch, session.settings = launch, event.settings
        session.is_attended, session.has_ended = event.is_attended, False
        session.changed.set()
        return session

    def add_bridge(self, bridge: Bridge) -> None:
        with self._lock:
            if earlier := self._bridges.get(bridge.event.client.pid):  # the plugin was reloaded
                self.remove_bridge(earlier)
            self._bridges[bridge.event.client.pid] = bridge

    def remove_bridge(self, bridge: Bridge) -> None:
        with self._lock:
            if self._bridges.get(bridge.event.client.pid) is bridge:
                del self._bridges[bridge.event.client.pid]
            self._detach(bridge)
        bridge.note_end()

    def _detach(self, bridge: Bridge) -> None:
        if (session := self.find(bridge.session)) and session.bridge is bridge:
            session.bridge, session.is_chat_turn = None, False
            session.parting = Deadline(time.time() + PARTING_SECONDS)
            session.changed.set()
            for other in self._bridges.values():
                if other is not bridge and other.session == session.id:
                    other.send({"do": "report"})

    def _attach(self, bridge: Bridge, report: HookEvent) -> Session:
        fields = {**report.fields, "transcript_path": str(likely_transcript(report.field("cwd"), report.session))}
        event = bridge.event._replace(fields=fields, settings=bridge.event.settings.reread(), fired=report.fired)
        launch = Launch.of(event, bridge.umask)
        session = self.add(report.session, launch, event.settings)
        session.launch = launch._replace(transcript=session.launch.transcript, folder=session.launch.folder)
        session.settings, session.is_attended, session.has_ended = event.settings, True, False
        if session.run:
            session.run.close()
        session.bridge = bridge
        return session

    def note_report(self, report: HookEvent) -> Session | None:
        """Each of a mod's reports holds its whole state, and may answer an order."""
        with self._lock:
            if not (bridge := self._bridges.get(report.client.pid)) or not report.session:
                return None
            if bridge.session != report.session:
                self._detach(bridge)
                bridge.session = report.session
            session = self.find(report.session)
            # Of two terminals that have one session open, replies go to the one that had the last turn.
            has_taken_over = session and session.bridge is not bridge and report.field("about") == "turn.start"
            if not (session and session.bridge) or has_taken_over:
                session = self._attach(bridge, report)
        bridge.is_in_turn = bool(report.fields.get("turn_id"))
        if mode := report.field("permission_mode"):
            bridge.has_mode = True
        if mode and session.bridge is bridge:
            session.launch = session.launch._replace(mode=mode, mode_is_live=True, as_of=report.fired)
        if report.field("about") == "turn.complete":
            session.is_chat_turn = False
        bridge.note_answer(report.field("id"), mapping(report.fields.get("answer")))
        session.changed.set()
        return session
