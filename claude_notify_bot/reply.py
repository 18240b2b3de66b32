"""A message from the owner, and our word on it."""

from __future__ import annotations

import time
from collections.abc import Iterable
from pathlib import Path

import claude_notify as core
from claude_notify import Block, Notice, Outbox, OutboxEntry, Problem
from claude_notify_bot.feishu.files import download
from claude_notify_bot.feishu.messages import Incoming
from claude_notify_bot.owner import Owner
from claude_notify_bot.wording import say


def text_notice(lang: str, line: str, *blocks: Block, session: str = "") -> Notice:
    """A short word of ours in answer to the owner, which no mute holds back."""
    return Notice(lang, "grey", line, core.host_name(), "", list(blocks), as_text=True, session=session, awaited=True)


class Reply:
    """A message from the owner, who is told what became of it even if this server dies first."""

    def __init__(self, message: Incoming, owner: Owner, outbox: Outbox, delay: float) -> None:
        self.message, self.owner, self.lang = message, owner, owner.settings.lang
        self.text = message.text
        self.received = time.time()
        self.written = self.received - max(delay, 0)
        self.session = ""  # that our words on it are about, so that they can be replied to
        self.is_withdrawn = False  # by a recall or by /stop
        self.has_receipt = False
        self.is_handed_over = False  # to a terminal, which cannot give it back
        self._outbox, self._route = outbox, owner.app._replace(reply_to=message.id)
        self._file: core.OutboxFile | None = None
        self._last_words = ""
        self._paths: list[Path] = []

    def _notice(self, line: str, blocks: Iterable[Block] = ()) -> Notice:
        notice = text_notice(self.lang, line, *blocks, session=self.session)
        return notice._replace(key=core.digest(self.message.id, line))

    def if_we_die(self, line: str) -> None:
        self._file, self._last_words = self._file or core.new_outbox_file(), line
        OutboxEntry(self._notice(line), self._route, self._file).store()

    def say_last_words(self) -> None:
        """For a server that is being stopped."""
        self.is_withdrawn = True
        if self._file:
            self.conclude(self._last_words)

    def tell(self, line: str) -> None:
        self.has_receipt = True
        self._outbox.add(OutboxEntry(self._notice(line), self._route))

    def conclude_with(self, notice: Notice) -> None:
        notice = notice._replace(awaited=True, session=self.session)
        self.conclude_quietly()
        entry = OutboxEntry(notice, self._route)
        if not notice.controls:  # whose keys would mean nothing to the next server
            entry.file = core.new_outbox_file()
            entry.store()
        self._outbox.add(entry)

    def conclude(self, line: str, *blocks: Block) -> None:
        self.conclude_with(self._notice(line, blocks))

    def refuse(self, why: str | Exception) -> None:
        if isinstance(why, Exception):
            why = core.mask(core.describe_error(why))
        core.log(f"a message from Feishu was not run: {why}")
        self.conclude(say(self.lang, "not_run", why))

    def conclude_quietly(self) -> None:
        """A card will say it."""
        if self._file:
            self._file.discard()
        self._file = None

    def prompt(self) -> str:
        """The owner's words, and where their files are. Raises Problem unless all of them could be fetched."""
        try:
            for attachment in self.message.attachments[len(self._paths) :]:
                self._paths.append(download(self.owner.app, self.message.id, attachment, self.lang))
        except Problem:
            for path in self._paths:
                core.remove(path)
            raise
        return "\n\n".join(filter(None, [self.text, "\n".join(f"Attached: {path}" for path in self._paths)]))
