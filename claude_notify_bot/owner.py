"""Whom an app obeys."""

from __future__ import annotations

from typing import NamedTuple

import claude_notify as core
from claude_notify import Destination, Settings


class Owner(NamedTuple):
    """Someone whom an app obeys, and the settings that said so."""

    app: Destination
    settings: Settings

    def has(self, app: Destination | None) -> bool:
        return app is not None and core.fingerprint(app) == core.fingerprint(self.app)

    def current(self) -> Owner | None:
        """With today's settings. None once the app or its owner is out of .env, whatever a session remembers."""
        settings = self.settings.reread()
        if any(map(self.has, settings.destinations)):
            return self._replace(settings=settings)
        return None
