"""How full a session's context is, and how much of its limits it has used."""

from __future__ import annotations

from typing import NamedTuple

import claude_notify as core
from claude_notify import Json, mapping, mappings, string


class Usage(NamedTuple):
    window: float = 0  # tokens
    limits: tuple[tuple[str, float], ...] = ()  # each kind, with its percentage; only a subscription has any
    cost: float = 0  # Claude Code's estimate, in dollars

    @classmethod
    def of_report(cls, usage: Json) -> Usage:
        """From the mod."""
        limits = [
            (string(each.get("kind")), core.number(each.get("percentUsed")))
            for each in mappings(usage.get("rateLimits"))
        ]
        window, cost = mapping(usage.get("context")).get("window"), mapping(usage.get("cost")).get("usd")
        return cls(core.number(window), tuple(limits), core.number(cost))

    @classmethod
    def of_run(cls, message: Json) -> Usage:
        """From a run's `rate_limit_event`, or its `result`."""
        windows = mapping(mapping(message.get("rate_limit_info")).get("unifiedWindows"))
        limits = [(kind, 100 * core.number(mapping(each).get("utilization"))) for kind, each in windows.items()]
        return cls(0, tuple(limits), core.number(message.get("total_cost_usd")))
