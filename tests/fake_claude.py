#!/usr/bin/env -S python3 -S
"""Stands in for `claude -p` on stream-json: records how it was run, acts on words in each prompt, runs the hooks."""

import json
import os
import queue
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

home, arguments = Path.home(), sys.argv[1:]
if arguments == ["--version"]:
    print("2.1.359 (Claude Code)")
    sys.exit()


def option(name):
    return arguments[arguments.index(name) + 1] if name in arguments else None


session = option("--session-id") or option("--resume")
prompts, responses, interrupted = queue.SimpleQueue(), queue.SimpleQueue(), threading.Event()
COMMANDS = [{"name": name, "builtin": True} for name in ("compact", "clear", "model", "config")] + [{"name": "greet"}]


def emit(**message):
    sys.stdout.write(json.dumps(message) + "\n")
    sys.stdout.flush()


def fire(name, **fields):
    hooks = json.loads((home / ".claude/skills/feishu-notify/hooks/hooks.json").read_bytes())["hooks"]
    event = {"hook_event_name": name, "session_id": session, "prompt_id": str(uuid.uuid4()), "cwd": os.getcwd()}
    event.update(fields, permission_mode=option("--permission-mode") or "default")
    event["transcript_path"] = str(home / f"{session}.jsonl")
    env = {**os.environ, "CLAUDE_CODE_ENTRYPOINT": "sdk-cli", "CLAUDE_PID": str(os.getpid())}
    command = hooks[name][0]["hooks"][0]["command"]
    return subprocess.run(command, shell=True, input=json.dumps(event), env=env, capture_output=True, text=True).stdout


def listen():
    for message in map(json.loads, sys.stdin):
        if message["type"] == "user":
            prompts.put(message)
            continue
        if message["type"] == "control_response":
            responses.put(message["response"])
            continue
        request = message["request"]
        response = {"subtype": "success", "request_id": message["request_id"], "response": {"commands": COMMANDS}}
        if request["subtype"] == "set_permission_mode":
            arguments[arguments.index("--permission-mode") + 1] = response["response"]["mode"] = request["mode"]
        if request.get("model") == "unknown" or request.get("mode") == "auto":
            response.update(subtype="error", error="No such model")
        emit(type="control_response", response=response)
        if request["subtype"] == "interrupt":
            while not prompts.empty():
                emit(type="command_lifecycle", command_uuid=prompts.get()["uuid"], state="cancelled")
            interrupted.set()
    prompts.put(None)


def take_turn(prompt):
    """Returns the fields of its result."""
    while "HOLD" in prompt and not (home / "go").exists():
        if interrupted.wait(0.02):
            return {"is_error": True}
    if "CRASH" in prompt:
        print("No conversation found; API_TOKEN=abcd1234efgh5678", file=sys.stderr, flush=True)
        os._exit(1)
    if "OVERLOAD" in prompt:
        fire("StopFailure", error="overloaded")
        return {"is_error": True}
    if prompt == "/compact":
        emit(type="system", subtype="compact_boundary")
    if "MUTE" in prompt or prompt == "/compact":
        return {"result": "", "num_turns": 0}
    if "FORM" in prompt:
        for subtype in ("unheard_of", "elicitation"):
            request = {"subtype": subtype, "mcp_server_name": os.environ.get("MCP_SERVER", "tickets")}
            emit(type="control_request", request_id="r", request=request)
            prompt += f" {responses.get().get('response')}"
    if "ASK" in prompt:
        prompt = fire("PermissionRequest", tool_name="Bash", tool_input={"command": "make"})
    if "NO HOOK" not in prompt:
        fire("Stop", last_assistant_message=f"Did: {prompt}")
    return {"result": f"Did: {prompt}", "num_turns": 1}


time.sleep(float(os.environ.get("SLOW_START", 0)))
threading.Thread(target=listen, daemon=True).start()
umask = os.umask(0o22)
while (message := prompts.get()) is not None:
    prompt = message["message"]["content"]
    interrupted.clear()
    run = {"arguments": arguments[: arguments.index("--input-format")], "prompt": prompt, "cwd": os.getcwd()}
    run.update(env=dict(os.environ), umask=umask, session=session, pid=os.getpid())
    with (home / "runs.jsonl").open("a") as file:
        file.write(json.dumps(run) + "\n")
    emit(type="system", subtype="init")
    emit(type="user", uuid=message["uuid"], isReplay=True)
    emit(type="result", **take_turn(prompt))
