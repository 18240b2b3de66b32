"""Approve is on offer only once the card has shown all of a request."""

import pytest

import claude_notify as cn
from claude_notify_bot.cards import request
from claude_notify_bot.cards.pages import shows_whole
from claude_notify_bot.cards.request import RequestCard
from events import request_event

FILLER = "a line that stays as it is\n" * 50_000


def after_every_page(card):
    for index in range(200):
        card.turn_to(index)
        card.notice()
    return card


@pytest.mark.parametrize(
    ("blocks", "is_whole"),
    [
        ([cn.plain("a")] * 90, True),
        ([cn.plain("a")] * 100, False),
        ([cn.plain("字" * 7000)], False),
        ([cn.plain("ab")._replace(limit=1)], False),
    ],
    ids=["fits", "too many elements", "too many bytes", "cut"],
)
def test_whether_a_card_shows_all_of_a_notice(blocks, is_whole):
    assert shows_whole(cn.Notice("en", "grey", "", "", "", blocks)) is is_whole


@pytest.mark.parametrize(
    ("tool", "arguments", "can_be_approved"),
    [
        ("Write", {"content": "字字字\n" * 100_000}, True),
        ("Write", {"content": "字字字\n" * 120_000}, False),
        ("Edit", {"old_string": "a\n" + FILLER, "new_string": "b\n" + FILLER}, False),
        ("AskUserQuestion", {"questions": [{"question": f"{number}?"} for number in range(80)]}, False),
    ],
    ids=["1 MB", "over the limit in bytes", "a short diff of what was not all searched", "a form that fills the card"],
)
def test_what_cannot_be_shown_cannot_be_approved(home, tool, arguments, can_be_approved):
    card = RequestCard(request_event(tool, **arguments), "t")
    assert after_every_page(card).can_be_approved() is can_be_approved


def test_a_page_that_does_not_exist_is_not_counted_as_read(home):
    card = RequestCard(request_event("Write", content=FILLER[:50_000]), "t")
    for index in [*range(-9, 0), *range(90, 99), 0]:
        card.turn_to(index)
    assert not card.can_be_approved()
    assert after_every_page(card).can_be_approved()


def test_a_page_that_was_cut_is_not_counted_as_read(home, monkeypatch):
    monkeypatch.setattr(request, "paginate", lambda blocks, frame: [blocks, [cn.plain("The end")]])
    card = RequestCard(request_event("Write", content=FILLER[:50_000]), "t")
    assert not after_every_page(card).can_be_approved()
