"""What a session is told, and what it acts through."""

from __future__ import annotations

from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple, Protocol

from claude_notify import Json
from claude_notify_bot.claude.channel import Channel
from claude_notify_bot.reply import Reply

if TYPE_CHECKING:
    from claude_notify_bot.session import Session


class State(Enum):
    CLOSED = auto()
    IDLE = auto()
    ASKING = auto()  # its last answer waits for a reply
    WORKING = auto()
    IN_DIALOG = auto()
    FAILED = auto()
    HALTED = auto()  # by Esc: it takes no reply until someone types there
    PROMPTING = auto()  # idle, but for a question of Claude Code's own, such as the sandbox's


class Sighting(NamedTuple):
    """What can be seen of a session from outside."""

    is_open: bool = False  # in a Claude Code other than our own run
    is_in_turn: bool = False  # there
    is_busy: bool = False  # if only with background work
    is_in_dialog: bool = False
    is_asking: bool = False
    since: float = 0


class World(Protocol):
    """What a session acts through. Nothing here waits: what comes of it is the session's next input."""

    def now(self) -> float: ...

    def sight(self, session: Session) -> Sighting: ...

    def has_prompt_since(self, session: Session, when: float) -> bool: ...

    def fetch(self, session: Session, reply: Reply) -> None:
        """Its files. Then `note_prompt`."""

    def start_run(self, session: Session, reply: Reply) -> None:
        """Then `note_run`, or `note_no_run`."""

    def hand_over(self, session: Session, channel: Channel, reply: Reply, prompt: str) -> None:
        """Then `note_fate`."""

    def acknowledge(self, session: Session, channel: Channel, reply: Reply, *, is_late: bool) -> None: ...

    def report_run(self, session: Session, reply: Reply, result: Json, turn_ends: int) -> None: ...

    def abort(self, session: Session, channel: Channel, lang: str) -> None:
        """Then `note_aborted`."""

    def fork(self, session: Session) -> Session: ...

    def note_change(self, session: Session) -> None:
        """While it `has_work`, it needs a `tick` now and then."""
