"""/diff: what a session has changed."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path

import claude_notify as core
from claude_notify import Block, BlockKind, Notice, Problem, note, plain, visible
from claude_notify_bot.cards.books import first_page
from claude_notify_bot.claude.launch import Launch, environment_of
from claude_notify_bot.claude.transcripts import began_at, words_in, written_by_claude
from claude_notify_bot.commands.file import CREDENTIAL_FILE
from claude_notify_bot.commands.message import MessageHandler
from claude_notify_bot.git import Repository
from claude_notify_bot.session import Session
from claude_notify_bot.wording import say

MAX_DIFF_BYTES = 1_000_000
MAX_SEARCHED_BYTES = 5_000_000  # of the diff with SEARCHED_CONTEXT
MAX_LISTED_FILES = 50
MAX_LISTED_COMMITS = 20
DIFF = ["diff", "--no-ext-diff", "--no-textconv", "--no-color", "--no-renames", "--ignore-submodules=all"]
KEY_LINE = r"(?m)^([-+ ] *)[A-Za-z0-9+/]{64,76}\r?$"  # a hunk can begin in the middle of a private key
SEARCHED_CONTEXT = "--unified=100"  # what tells of a secret, such as a table's head, can stand far above a change


def holds_credentials(path: str) -> bool:
    return bool(re.search(CREDENTIAL_FILE, path)) and not path.lower().endswith((".example", ".sample", ".template"))


def lines_of(diff: bytes) -> list[str]:
    text = diff.decode("utf-8", "replace").replace("\r\n", "\n").rstrip("\n")
    return re.sub(r"(?m)^(@@ .*? @@).*", r"\1", text).split("\n")  # git quotes any earlier line there, cut short


def masks_for(lines: list[str]) -> dict[str, str]:
    """Each side is masked as the text that it is: removed lines can stand between a label and its new value."""
    masks = {}
    for other_side in "-+":
        own = [line for line in lines if not line.startswith(other_side)]
        side = "\n".join(line[1:] for line in own)
        for line, text in zip(own, core.hide(side, core.find_secrets(side), keep_lines=True).split("\n")):
            if text != line[1:]:
                masks[line] = line[:1] + text
    return masks


def masked_diff(diff: bytes, with_context: bytes) -> str:
    lines = lines_of(diff)
    masks = {**masks_for(lines), **masks_for(lines_of(with_context))}
    return re.sub(KEY_LINE, rf"\1{core.MASK}", "\n".join(masks.get(line, line) for line in lines))


class Changes:
    """What `git status` lists, with the content of only what git tracks in clear, or Claude has written."""

    def __init__(self, launch: Launch, lang: str) -> None:
        self._git = Repository(launch.folder, environment_of(launch, lang))
        self._folder, self._transcript, self._lang = os.path.realpath(launch.folder), Path(launch.transcript), lang
        self._counts: dict[str, tuple[int, int]] = {}  # lines added and removed, of the files that are shown
        self._withheld: dict[str, str] = {}  # why each of the others is not: a key of WORDING
        self._notes: list[Block] = []
        self._diff = self._with_context = b""

    @functools.cached_property
    def _written(self) -> dict[str, set[str]]:
        return written_by_claude(self._transcript)

    def _in_full(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._git.folder, path))

    def _is_too_large(self) -> bool:
        return len(self._diff) > MAX_DIFF_BYTES or len(self._with_context) > MAX_SEARCHED_BYTES

    def _reasons_to_withhold(self, paths: list[str], *revisions: str) -> dict[str, str]:
        old, new = [*revisions, "--cached"][:2]
        filtered = self._git.filtered(paths)
        encrypted = self._git.encrypted(paths, old) | self._git.encrypted(paths, new)
        listing = self._git.about(paths, *DIFF, "--name-status", "--diff-filter=AD", *revisions)
        added_or_deleted, reasons = dict(zip(listing[1::2], listing[::2])), {}
        for protected in (filtered, encrypted):  # one that is gone may have been moved, and be in clear there
            if any(added_or_deleted.get(path) == "D" for path in protected):
                added = [path for path, change in added_or_deleted.items() if change == "A"]
                protected.update(path for path in added if self._in_full(path) not in self._written)
        for path in paths:
            in_full = self._in_full(path)
            if path in self._git.submodules:
                reasons[path] = "submodule"
            elif path in filtered:
                reasons[path] = "filtered"
            elif path in encrypted:
                reasons[path] = "encrypted"
            elif not (Path(in_full).is_relative_to(self._folder) or in_full in self._written):
                reasons[path] = "outside"
            elif added_or_deleted.get(path) == "D" and os.path.lexists(in_full):  # after `git rm --cached`
                reasons[path] = "no_longer_tracked"
            elif path in added_or_deleted and holds_credentials(path):  # `git add -A` takes them by mistake
                reasons[path] = "credentials"
        return reasons

    def _add_tracked(self, paths: list[str], *revisions: str) -> None:
        reasons = self._reasons_to_withhold(paths, *revisions)
        self._withheld.update(reasons)
        in_clear = [path for path in paths if path not in reasons]
        for line in self._git.about(in_clear, *DIFF, "--numstat", *revisions):
            added, removed, path = line.split("\t", 2)
            if added == "-":
                self._withheld[path] = "binary"
            else:
                self._counts[path] = int(added), int(removed)
        texts = [path for path in in_clear if path in self._counts]
        for start in range(0, len(texts), 200):
            if not self._is_too_large():
                batch = [*revisions, "--", *texts[start : start + 200]]
                self._diff += self._git.output(*DIFF, *batch, limit=MAX_DIFF_BYTES)
                self._with_context += self._git.output(*DIFF, SEARCHED_CONTEXT, *batch, limit=MAX_SEARCHED_BYTES)

    def _add_new_file(self, path: str, *, is_filtered: bool) -> None:
        """It is shown only if each word in it is Claude's: the user may have filled a key in since."""
        file = Path(self._in_full(path))
        self._withheld[path] = "filtered" if is_filtered else "untracked"
        if is_filtered or file.is_symlink() or not file.is_file() or file.stat().st_size > MAX_DIFF_BYTES:
            return
        content = file.read_bytes()
        if words_in(content.decode("utf-8", "replace")) <= self._written[str(file)]:
            del self._withheld[path]
            self._counts[path] = len(content.splitlines()), 0
            self._diff += b"\n+".join([b"--- /dev/null\n+++ b/" + os.fsencode(path), *content.splitlines()]) + b"\n"

    def _add_untracked(self, listed: list[str]) -> None:
        """A new folder is listed as one name."""
        written = [
            Path(path).relative_to(self._git.folder).as_posix()
            for path in (self._written if listed else [])
            if Path(path).is_relative_to(self._git.folder)
        ]
        folders = tuple(name for name in listed if name.endswith("/"))
        written = [path for path in written if path in listed or path.startswith(folders)]
        self._withheld.update(dict.fromkeys(listed, "untracked"))
        filtered = self._git.filtered(written)
        for path in self._git.about(written, "ls-files", "--others", "--exclude-standard"):
            if path in written:
                self._add_new_file(path, is_filtered=path in filtered)

    def _add_uncommitted(self) -> None:
        status = {entry[3:]: entry[:2] for entry in self._git.names("status", "--porcelain", "--no-renames")}
        tracked = [path for path, state in status.items() if state != "??"]
        touched = [
            path
            for path in self._git.filtered([path for path in tracked if status[path] == " M"])
            if path not in self._git.submodules
            and self._git.has_same_size(path)
            and self._in_full(path) not in self._written
        ]
        if touched:
            self._notes.append(note(say(self._lang, "not_compared", len(touched))))
        self._add_tracked([path for path in tracked if path not in touched], self._git.commit())
        self._add_untracked([path for path, state in status.items() if state == "??"])

    def _add_commits(self) -> list[Block]:
        base, head = self._git.commit(f"--before=@{began_at(self._transcript):.0f} +0000"), self._git.commit()
        if base == head:
            return []
        subjects = self._git.text("rev-list", "--oneline", f"-{MAX_LISTED_COMMITS}", head, f"^{base}", "--")
        self._add_tracked(self._git.names(*DIFF, "--name-only", base, head), base, head)
        lines = [say(self._lang, "commits"), *(core.short_line(line, 100) for line in subjects.splitlines())]
        return [plain("\n".join(lines))]

    def blocks(self) -> list[Block]:
        """A summary, then the diff. Raises Problem or OSError."""
        lang, blocks = self._lang, []
        self._add_uncommitted()
        if not self._counts and set(self._withheld.values()) <= {"untracked", "outside"}:
            blocks = self._add_commits()
        files = [(path, f"+{added} -{removed}") for path, (added, removed) in self._counts.items()]
        files += [(path, say(lang, reason)) for path, reason in self._withheld.items()]
        if not files:
            return [*(blocks or [plain(say(lang, "no_changes"))]), *self._notes]
        added, removed = (sum(count[column] for count in self._counts.values()) for column in (0, 1))
        summary = [say(lang, "changes_total", len(files), added, removed)]
        summary += [f"{core.short_line(path, 100)}  {remark}" for path, remark in files[:MAX_LISTED_FILES]]
        if len(files) > MAX_LISTED_FILES:
            summary.append(f"… +{len(files) - MAX_LISTED_FILES}")
        blocks += [plain("\n".join(summary)), *self._notes]
        if self._is_too_large():
            return [*blocks, note(say(lang, "diff_too_large"))]
        if self._diff:
            blocks.append(Block(BlockKind.CODE, visible(masked_diff(self._diff, self._with_context)), language="diff"))
        return blocks


def diff(handler: MessageHandler, arguments: str) -> None:
    def show(session: Session) -> None:
        handler.is_about(session)
        try:
            blocks = Changes(session.launch, handler.lang).blocks()
        except (Problem, OSError) as problem:
            raise Problem(say(handler.lang, "git_failed", core.short_line(str(problem), 300))) from None
        notice = Notice(handler.lang, "blue", say(handler.lang, "changes"), session.name, "", blocks)
        handler.voice.conclude_with(first_page(notice, handler.owner.app))

    if session := handler.current_session():
        handler.in_thread(show, session)
