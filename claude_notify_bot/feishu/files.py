"""Pictures and files in the chat."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import time
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.parse import quote

import claude_notify as core
from claude_notify import Deadline, Delivery, Destination, Outcome, Problem, string
from claude_notify_bot.feishu.messages import Attachment
from claude_notify_bot.feishu.scopes import READ_SCOPE, UPLOAD_SCOPE, failure_of
from claude_notify_bot.wording import say

FILES = core.HOME / "files"
MAX_FILE_BYTES = 20 << 20
FILE_SECONDS = 7 * core.DAY
DOWNLOAD_SECONDS = UPLOAD_SECONDS = 120
MAX_PICTURE_BYTES, MAX_UPLOAD_BYTES = 10 << 20, 30 << 20  # Feishu's limits
PICTURE_TYPES = {"image/png": ".png", "image/jpeg": ".jpg", "image/gif": ".gif", "image/webp": ".webp"}


def mark_of(session_id: str) -> str:
    """What the names of a session's files begin with."""
    return core.digest(session_id)[:12] + "-"


def was_sent_to(session_id: str, path: str) -> bool:
    """Whether it is a file that the owner sent to that session. A link is not: Claude could have made it."""
    file = Path(os.path.realpath(path))
    is_ours = os.path.isabs(path) and file.parent == FILES.resolve() and file.name.startswith(mark_of(session_id))
    return is_ours and file.is_file() and file.stat().st_nlink == 1


def save_download(response: HTTPResponse, attachment: Attachment, session_id: str, lang: str) -> Path:
    """Under a name of ours: of the sender's, only a plain suffix is kept."""
    suffix = PICTURE_TYPES.get(response.headers.get_content_type(), ".png")
    if attachment.kind == "file":
        suffix = "".join(re.findall(r"\.[A-Za-z0-9]{1,10}\Z", attachment.name))
    path = FILES / f"{mark_of(session_id)}{secrets.token_hex(8)}{suffix}"
    patience = Deadline(time.time() + DOWNLOAD_SECONDS)
    with contextlib.ExitStack() as on_failure, core.open_private(path, "xb") as file:
        on_failure.callback(core.remove, path)
        while data := response.read1(1 << 18):
            if file.tell() + len(data) + (response.length or 0) > MAX_FILE_BYTES:
                raise Problem(say(lang, "file_too_large", MAX_FILE_BYTES >> 20))
            if not patience.left():
                raise OSError("it took too long")
            file.write(data)
        if response.length:
            raise OSError("it was cut short")
        file.flush()
        on_failure.pop_all()
    return path


def download(app: Destination, attachment: Attachment, session_id: str, lang: str) -> Path:
    """Raises Problem."""
    message_id, key = quote(attachment.message_id, ""), quote(attachment.key, "")
    url = f"{app.url}/open-apis/im/v1/messages/{message_id}/resources/{key}"
    saved = []

    def exchange(headers: dict[str, str], kind: str = attachment.kind) -> core.Response:
        connection = core.send_request("GET", f"{url}?type={kind}", None, headers, core.REQUEST_SECONDS, app.network)
        with contextlib.closing(connection), connection.getresponse() as response:
            if response.status == 502 and kind == "file":  # as for some iPhone videos
                return exchange(headers, "media")
            if response.status != 200:
                return core.Response(response.status, core.parse_object(response.read(core.MAX_RESPONSE_BYTES)))
            saved.append(save_download(response, attachment, session_id, lang))
            return core.Response(200, {"code": 0})

    try:
        result = core.with_token(app, exchange)[0]
    except (OSError, HTTPException) as error:
        raise Problem(say(lang, "no_download", error)) from None
    if not saved:
        raise Problem(say(lang, "no_download", failure_of(result, READ_SCOPE, lang)))
    return saved[0]


def multipart(fields: dict[str, str], name: str, content: bytes) -> tuple[bytes, str]:
    """A form with one file, and its content type. The file's own name travels as a field, where it needs no quoting."""
    boundary = secrets.token_hex(16)
    head = "".join(
        f'--{boundary}\r\nContent-Disposition: form-data; name="{field}"\r\n\r\n{value}\r\n'
        for field, value in fields.items()
    )
    head += f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"; filename="{name}"\r\n'
    head += "Content-Type: application/octet-stream\r\n\r\n"
    body = b"".join([core.encode_text(head), content, f"\r\n--{boundary}--\r\n".encode()])
    return body, f"multipart/form-data; boundary={boundary}"


def upload(app: Destination, kind: str, name: str, content: bytes) -> tuple[Delivery, str]:
    """As an "image" or a "file". Also returns its key. Raises OSError."""
    fields = {"image_type": "message"} if kind == "image" else {"file_type": "stream", "file_name": name}
    body, content_type = multipart(fields, kind, content)
    url = f"{app.url}/open-apis/im/v1/{kind}s"

    def exchange(headers: dict[str, str]) -> core.Response:
        return core.fetch(url, body, UPLOAD_SECONDS, app.network, {**headers, "Content-Type": content_type})

    result, data = core.with_token(app, exchange)
    return result, string(data.get(f"{kind}_key"))


def send_file(app: Destination, name: str, content: bytes, lang: str) -> str:
    """A picture as a picture, if Feishu takes it as one. Returns the message's id. Raises Problem or OSError."""
    is_picture = name.lower().endswith((*PICTURE_TYPES.values(), ".jpeg")) and len(content) <= MAX_PICTURE_BYTES
    for kind in ("image", "file") if is_picture else ("file",):
        result, key = upload(app, kind, name, content)
        if key:
            message = {"msg_type": kind, "content": {f"{kind}_key": key}}
            result = core.post_message(message, app, secrets.token_hex(12), core.Attempt())
        if result.outcome is not Outcome.REFUSED:
            break
    if not result.message_id:
        raise failure_of(result, UPLOAD_SCOPE, lang)
    return result.message_id
