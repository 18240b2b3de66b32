"""Which session the chat was about, and when. Words that quote nothing go by that."""

from __future__ import annotations

import threading
from typing import NamedTuple

import claude_notify as core
from claude_notify import Destination, mappings, string

TOPICS = core.STATE / "topics"  # a file for each owner
MAX_MENTIONS = 40
SURPRISE_SECONDS = 30  # words may have been begun before a message that came so shortly before them


class Mention(NamedTuple):
    """A message in the chat that is about a session."""

    time: float
    session: str
    is_unprompted: bool  # a card that came by itself, not the owner's words or our answer to them


def sessions_meant(mentions: list[Mention], written: float) -> list[str]:
    """The one that words were written to; or several, the latest first, if the chat had only just turned by itself."""
    meant = []
    for mention in sorted((each for each in mentions if each.time <= written), reverse=True):
        meant.append(mention.session)
        if not mention.is_unprompted or mention.time < written - SURPRISE_SECONDS:
            break
    return list(dict.fromkeys(meant))


class Topics:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    def _mentions(self, app: Destination) -> list[Mention]:
        records = mappings(core.read_state(TOPICS / core.fingerprint(app)).get("mentions"))
        return [
            Mention(core.number(each.get("time")), string(each.get("session")), bool(each.get("is_unprompted")))
            for each in records
        ]

    def note(self, app: Destination, mention: Mention) -> None:
        with self._lock:
            mentions = [each._asdict() for each in [*self._mentions(app), mention][-MAX_MENTIONS:]]
            core.write_state(TOPICS / core.fingerprint(app), {"mentions": mentions})

    def meant(self, app: Destination, written: float) -> list[str]:
        return sessions_meant(self._mentions(app), written)
