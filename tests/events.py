"""Hook events for code that runs inside the test process."""

import json
import os
import time

import claude_notify as cn

RULE = {
    "type": "addRules",
    "rules": [{"toolName": "Bash", "ruleContent": "npm install *"}],
    "behavior": "allow",
    "destination": "localSettings",
}


def hook_event(fields, variables=()):
    raw = fields if isinstance(fields, bytes) else json.dumps(fields).encode()
    envelope = cn.new_envelope(raw, time.time(), "")
    return cn.parse_event({**envelope, "environment": {**os.environ, **dict(variables)}})


def request_event(tool, suggestions=(), **arguments):
    fields = {"tool_name": tool, "tool_input": arguments, "permission_suggestions": list(suggestions)}
    return hook_event({"hook_event_name": "PermissionRequest", **fields}, {"NOTIFY_LANG": "en"})
