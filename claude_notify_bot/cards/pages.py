"""Cards that have pages."""

from __future__ import annotations

import claude_notify as core
from callback_server import button_rows
from claude_notify import Block, BlockKind, Json, Notice, note
from claude_notify_bot.cards.controls import callback_button
from claude_notify_bot.wording import say

PAGE_SLACK_BYTES = 1900  # for a page's number, its notes and its two buttons
MAX_ELEMENTS = 200
LEAST_BLOCK_BYTES = 300
ELEMENT_BYTES = 110  # counting no element as less keeps a page within Feishu's number of them


def shows_whole(notice: Notice) -> bool:
    """Whether its card holds all of it."""
    if any(block.is_cut for block in notice.blocks):
        return False
    body = core.card_message(notice)
    return core.fits(body) and core.encode(body).count(b'{"tag":') <= MAX_ELEMENTS


def size_on_card(elements: object) -> int:
    """In bytes of MAX_BODY_BYTES, whichever of Feishu's two limits is the tighter."""
    raw = core.encode(elements)
    return max(len(raw), core.quoted_size(raw) * core.MAX_BODY_BYTES // core.MAX_QUOTED_BYTES + 1)


def block_size(block: Block) -> int:
    # As code, a table takes a few bytes more than as a table.
    elements = core.block_elements(block._replace(limit=len(block.text)), 0)
    crowding = ELEMENT_BYTES * core.encode(block.controls).count(b'{"tag":')
    return max(size_on_card(elements), crowding + LEAST_BLOCK_BYTES)


def fitting_piece(block: Block, start: int, room: int, guess: int) -> tuple[Block, int]:
    """What fits in so many bytes, from `start` on, and its size. It ends with a line, or else a word, where it can."""
    length = guess
    while True:
        end = start + length
        if end < len(block.text):
            breaks = (block.text.rfind(separator, start + length // 2, end) + 1 for separator in "\n ")
            end = next(filter(None, breaks), end)
        piece = block._replace(text=block.text[start:end], limit=end - start)
        if (size := block_size(piece)) <= room or not piece.text:
            return piece, size
        length = len(piece.text) * room // size * 49 // 50


def divisible(block: Block, room: int) -> list[Block]:
    """Markdown that needs several pages is taken apart, so that code stays code on the next page."""
    if block.kind not in (BlockKind.MARKDOWN, BlockKind.PLAN) or (len(block.text) < room and block_size(block) <= room):
        return [block]
    parts = []
    for language, text in core.split_fences(block.text):
        if language is not None:
            kind = BlockKind.LITERAL if block.kind is BlockKind.PLAN else BlockKind.CODE
            parts.append(Block(kind, text or " ", language=language))
        elif text.strip():
            parts.append(Block(block.kind, text))
    return parts


def paginate(blocks: list[Block], frame: Notice) -> list[list[Block]]:
    """Split blocks into pages that fit beside what `frame` holds. Returns [] if under 3,000 bytes are free."""
    page_room = core.MAX_BODY_BYTES - size_on_card(core.card_message(frame)) - PAGE_SLACK_BYTES
    if page_room < 3000:
        return []
    pages: list[list[Block]] = [[]]
    room = page_room
    for block in [part for whole in blocks for part in divisible(whole, page_room)]:
        start, density = 0, 1.0  # characters in a byte, so that most pages are measured only once
        while start < len(block.text):
            if room < 3 * LEAST_BLOCK_BYTES or (block.controls and room < block_size(block)):
                pages.append([])
                room = page_room
            piece, size = fitting_piece(block, start, room, int(room * density))
            start, room = start + len(piece.text), room - size
            if piece.text:
                pages[-1].append(piece)
            if len(piece.text) > 2000:
                density = 0.98 * len(piece.text) / size
            if start < len(block.text):
                pages.append([])
                room = page_room
                if piece.text and not piece.text.endswith("\n"):
                    pages[-2].append(note(say(frame.lang, "line_goes_on")))
                    pages[-1].append(note(say(frame.lang, "line_went_on")))
    return pages


def page_of(frame: Notice, pages: list[list[Block]], index: int, value: Json) -> Notice:
    """A page, above what `frame` holds, with its number. Its buttons send `value`, and the `page` they open."""
    lang, count = frame.lang, len(pages)
    blocks = [*pages[index], *frame.blocks]
    if count > 1:
        blocks.append(note(say(lang, "page", index + 1, count)))
    turns = [(label, page) for label, page in (("previous", index - 1), ("next", index + 1)) if 0 <= page < count]
    buttons = button_rows([callback_button(say(lang, label), {**value, "page": page}) for label, page in turns])
    return frame._replace(blocks=blocks, controls=(*buttons, *frame.controls))


def page_asked_for(value: Json, count: int) -> int:
    """A negative one counts from the end. There may be fewer by now."""
    index = int(core.number(value.get("page")))
    return max(0, count + index) if index < 0 else min(index, count - 1)
