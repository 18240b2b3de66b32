#!/usr/bin/env python3
"""Stands in for `claude -p --resume`: records how it was run, acts on words in the prompt, and runs the hooks."""

import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

home, arguments, prompt = Path.home(), sys.argv[1:], sys.stdin.buffer.read().decode()
session = arguments[arguments.index("--session-id" if "--session-id" in arguments else "--resume") + 1]
run = {"arguments": arguments, "prompt": prompt, "cwd": os.getcwd(), "env": dict(os.environ), "umask": os.umask(0o22)}
with (home / "runs.jsonl").open("a") as file:
    file.write(json.dumps({**run, "session": session}) + "\n")


def fire(name, **fields):
    hook = json.loads((home / ".claude" / "settings.json").read_bytes())["hooks"][name][0]["hooks"][0]["command"]
    mode = arguments[arguments.index("--permission-mode") + 1]
    event = {"hook_event_name": name, "session_id": session, "prompt_id": str(uuid.uuid4()), "permission_mode": mode}
    event.update(fields, cwd=os.getcwd(), transcript_path=str(home / f"{session}.jsonl"))
    env = {**os.environ, "CLAUDE_CODE_ENTRYPOINT": "sdk-cli", "CLAUDE_PID": str(os.getpid())}
    return subprocess.run(hook, shell=True, input=json.dumps(event), env=env, capture_output=True, text=True).stdout


while "HOLD" in prompt and not (home / "go").exists():
    time.sleep(0.02)
if "CRASH" in prompt:
    sys.exit("No conversation found; API_TOKEN=abcd1234efgh5678")
if "OVERLOAD" in prompt:
    fire("StopFailure", error="overloaded")
    sys.exit(1)
answer = fire("PermissionRequest", tool_name="Bash", tool_input={"command": "make"}) if "ASK" in prompt else prompt
print(f"Did: {answer}")
if "NO HOOK" not in prompt:
    fire("Stop", last_assistant_message=f"Did: {answer}")
