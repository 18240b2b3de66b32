"""Buttons and fields that answer over the long connection, and the response to a click."""

from __future__ import annotations

import claude_notify as core
from callback_server import button
from claude_notify import Json, Notice


def callback_button(label: str, value: Json, style: str = "default") -> Json:
    return button(label, {"type": "callback", "value": value}, style)


def toast(kind: str, text: str) -> Json:
    return {"toast": {"type": kind, "content": text}}


def new_card(notice: Notice) -> Json:
    """The part of a click's response that replaces the card. It costs no API call."""
    if card := core.render(notice).get("card"):
        return {"card": {"type": "raw", "data": card}}
    return {}


def text_input(name: str, hint: str, label: str = "") -> Json:
    field = {"tag": "input", "name": name, "placeholder": core.plain_text(hint), "width": "fill"}
    if label:
        field["label"] = core.plain_text(label)
    return field


def submit_button(label: str, value: dict[str, str], style: str = "default") -> Json:
    """Its value stands in it three times, since Feishu has been seen to drop it, and to refuse a button without it."""
    name = "_".join(word for pair in value.items() for word in pair)
    return {**callback_button(label, value, style), "name": name, "value": value, "form_action_type": "submit"}
