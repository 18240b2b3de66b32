"""What the owner sent, live or while nobody listened."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote, urlencode

import claude_notify as core
from claude_notify import Delivery, Destination, Json, Outcome, mapping, mappings, string
from claude_notify_bot.feishu.scopes import READ_SCOPE, failure_of

# How Feishu marks a link that it has found in typed text.
FOUND_LINK = r"\[([^][\n]{1,2000})\]\((?:https?://|mailto:)?\1/?\)"


class Attachment(NamedTuple):
    kind: str  # "image" or "file", as the API calls them
    key: str
    name: str = ""
    message_id: str = ""


class Incoming(NamedTuple):
    """A message from the chat."""

    id: str
    text: str
    attachments: list[Attachment]
    is_supported: bool  # False if some of it cannot be passed on
    quoted: list[str]  # the message that it replies to, then the first of that chain
    sent: float  # by Feishu's clock; 0 if it is not known


def attachment_in(node: Json) -> Attachment | None:
    if key := string(node.get("file_key")):  # before the picture, which for a video is only its cover
        return Attachment("file", key, string(node.get("file_name")))
    if key := string(node.get("image_key")):
        return Attachment("image", key)
    return None


def node_text(node: Json) -> str | None:
    """A piece of a formatted message as Markdown, or None if it is neither text nor a file."""
    tag, text, link = node.get("tag"), string(node.get("text")), string(node.get("href"))
    if tag == "code_block":
        fence, code = core.fence_for(text), text.rstrip("\n")
        return f"{fence}{string(node.get('language')).lower()}\n{code}\n{fence}"
    if tag == "a":
        text = f"[{text or link}]({link})"
    elif "text" not in node:
        others = {"at": string(node.get("user_id")), "hr": "---", "emotion": f":{node.get('emoji_type')}:"}
        return "" if attachment_in(node) else others.get(string(tag))
    if isinstance(style := node.get("style"), list) and "lineThrough" in style and text.strip():
        return text.replace(text.strip(), f"~~{text.strip()}~~")
    return text


def post_lines(lines: object) -> list[list[Json]]:
    if not isinstance(lines, list):
        return []
    return [mappings(line) for line in lines]


def read_post(post: Json) -> tuple[str, list[Attachment], bool]:
    """A formatted message's text and files, and whether that is all of it."""
    if "content" not in post and "files" not in post:  # it is wrapped in a locale
        post = next(iter(mappings(list(post.values()))), {})
    lines = post_lines(post.get("content"))
    if mappings(post.get("content")):  # one line, not a list of lines
        lines = [mappings(post["content"])]
    markdown = post_lines(post.get("content_v2"))
    texts = [[node_text(node) for node in line] for line in (markdown if any(markdown) else lines)]
    files = mappings(post.get("files"))
    nodes = [*(node for line in [*lines, *markdown] for node in line), *files]
    attachments = list({each.key: each for each in map(attachment_in, nodes) if each}.values())
    has_all_files = all(attachment_in(file) and not file.get("is_folder") for file in files)
    is_whole = has_all_files and not any(None in line for line in texts)
    text = "\n".join([string(post.get("title")), *("".join(filter(None, line)) for line in texts)])
    return text, attachments, is_whole


def read_message(message: Json) -> Incoming:
    content, kind = core.parse_object(core.encode_text(string(message.get("content")))), message.get("message_type")
    text, is_whole = "", True
    attachments: list[Attachment] = []
    if kind == "post":
        text, attachments, is_whole = read_post(content)
    elif kind == "text":
        text = string(content.get("text"))
    elif kind == "audio":
        text = string(content.get("speech_to_text"))
    elif kind in ("image", "file", "media") and (attachment := attachment_in(content)):
        attachments = [attachment]
    names = {
        string(mention.get("key")): "" if mention.get("mentioned_type") == "bot" else f"@{mention.get('name')}"
        for mention in mappings(message.get("mentions"))
    }
    text = re.sub(r"@_user_[0-9]+", lambda found: names.get(found[0], found[0]), text)
    text = re.sub(FOUND_LINK, r"\1", text).strip()
    quoted = list(filter(None, [string(message.get("parent_id")), string(message.get("root_id"))]))
    milliseconds = str(message.get("create_time"))[:15]
    sent = int(milliseconds) / 1000 if milliseconds.isdecimal() else 0
    is_supported = is_whole and bool(text or attachments)
    message_id = string(message.get("message_id"))
    attachments = [attachment._replace(message_id=message_id) for attachment in attachments]
    return Incoming(message_id, text, attachments, is_supported, quoted, sent)


def history(app: Destination, chat_id: str, since: float, lang: str) -> Iterator[tuple[str, Json]]:
    """What users have sent since then, oldest first: each sender, and the message as an event would hold it."""
    query = {"container_id_type": "chat", "container_id": chat_id, "start_time": int(since)}
    query.update(sort_type="ByCreateTimeAsc", page_size=50)
    for _ in range(20):
        result, data = core.call_app(app, "GET", f"im/v1/messages?{urlencode(query)}")
        if result.outcome is not Outcome.SENT:
            raise failure_of(result, READ_SCOPE, lang)
        for item in mappings(data.get("items")):
            sender, content = mapping(item.get("sender")), mapping(item.get("body")).get("content")
            if sender.get("sender_type") == "user" and not item.get("deleted"):
                yield string(sender.get("id")), {**item, "message_type": item.get("msg_type"), "content": content}
        if not data.get("has_more"):
            return
        query["page_token"] = string(data.get("page_token"))


def react(app: Destination, message_id: str) -> Delivery:
    path, body = f"im/v1/messages/{quote(message_id, '')}/reactions", {"reaction_type": {"emoji_type": "OnIt"}}
    try:
        return core.call_app(app, "POST", path, body)[0]
    except OSError as error:
        return Delivery(Outcome.DOWN, str(error))
