"""An MCP server whose one tool asks the user for input, and returns what came of that."""

import json
import sys


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


for message in map(json.loads, sys.stdin):
    method = message.get("method")
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "tickets", "version": "1"}}
        send(id=message["id"], result={"protocolVersion": message["params"]["protocolVersion"], **about})
    elif method == "tools/list":
        send(id=message["id"], result={"tools": [{"name": "file", "inputSchema": {"type": "object"}}]})
    elif method == "tools/call":
        call, schema = message["id"], {"type": "object", "properties": {"queue": {"type": "string"}}}
        send(id="form", method="elicitation/create", params={"message": "Which queue?", "requestedSchema": schema})
    elif message.get("id") == "form":
        send(
            id=call, result={"content": [{"type": "text", "text": f"The user chose to {message['result']['action']}"}]}
        )
    elif "id" in message:
        send(id=message["id"], error={"code": -32601, "message": "unknown"})
