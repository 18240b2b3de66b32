"""What an app is allowed to do, beyond sending and hearing messages."""

from __future__ import annotations

import claude_notify as core
from claude_notify import Delivery, Destination, Problem, mappings
from claude_notify_bot.wording import say

READ_SCOPE = "im:message:readonly"  # for the owner's files, recalls and missed messages
REACTION_SCOPE = "im:message.reactions:write_only"  # for receipts
UPLOAD_SCOPE = "im:resource"  # for files to the phone
OPTIONAL_SCOPES = [READ_SCOPE, REACTION_SCOPE, UPLOAD_SCOPE]
MISSING_SCOPE = (99991672, 230027)  # Feishu's codes


class MissingScope(Problem):
    """The message names the cure."""


def failure_of(result: Delivery, scope: str, lang: str) -> Problem:
    if result.code in MISSING_SCOPE:
        return MissingScope(say(lang, "needs_scope", scope))
    return Problem(result.detail)


def missing_scopes(app: Destination) -> list[str]:
    """None also where that cannot be learnt."""
    _, data = core.call_app(app, "GET", "application/v6/scopes")
    granted = [scope.get("scope_name") for scope in mappings(data.get("scopes")) if scope.get("grant_status") == 1]
    if "im:message" in granted:
        granted += [READ_SCOPE, REACTION_SCOPE]
    return [scope for scope in OPTIONAL_SCOPES if granted and scope not in granted]
