"""The `text` part of benchmark.py: the cost of each text rule on awkward input, which should grow linearly."""

import os
import random
import sys
import timeit

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

import claude_notify as cn
from claude_notify_bot.cards.request import RequestCard
from events import request_event

SIZES = (10_000, 100_000, 1_000_000)
PIECES = [
    "a",
    "key",
    "token=",
    "`",
    "``",
    "|",
    "-",
    "[",
    "](",
    "(",
    "<",
    '"',
    "'",
    " ",
    "\n",
    "?",
    "http://",
    "@",
    "字",
]
HINTS = " ".join([cn.LABEL_HINTS, *(rule.hints for rule in cn.SECRET_RULES)]) + " "
rng = random.Random()
TEXTS = {
    "one long word": lambda size: "key" + "a" * size,
    "one word of keys": lambda size: "key" * (size // 3),
    "backticks": lambda size: "a" + "`" * size,
    "ever longer backtick runs": lambda size: " ".join("`" * n for n in range(1, int((2 * size) ** 0.5))),
    "pipes": lambda size: "|" * size,
    "pipes and dashes on lines": lambda size: "|-" * (size // 4) + "\n" + "|-" * (size // 4) + "x",
    "open links": lambda size: "[a](" * (size // 4),
    "one long URL": lambda size: "https://a/" + "b=字" * (size // 3),
    "assignments": lambda size: 'A_TOKEN="a b1234567" ' * (size // 21),
    "many names": lambda size: "".join(f"K{n}_TOKEN=abc{n}def $K{n}_TOKEN;" for n in range(size // 38)),
    "an unclosed quote": lambda size: 'password="' + "\\" * size + "\n",
    "key headers": lambda size: "-----BEGIN PRIVATE KEY-----a" * (size // 28),
    "KEY=": lambda size: "KEY=" * (size // 4),
    "key: ": lambda size: "key: " * (size // 5),
    "password:": lambda size: "password:" * (size // 9),
    "programs": lambda size: "curl mysql redis-cli sshpass " * (size // 29),
    "addresses": lambda size: "://a:" * (size // 5) + "@",
    "token prefixes": lambda size: "sk-eyJ-" * (size // 7),
    "curl": lambda size: "curl " * (size // 5),
    "sk-": lambda size: "sk-" * (size // 3),
    "every rule's hint": lambda size: HINTS * (size // len(HINTS)),
    "hints among prose": lambda size: (HINTS + "some_word and-another, " * 1000) * (size // 23_000 + 1),
    "hyphens": lambda size: "token" + "a-" * (size // 2),
    "blank lines": lambda size: "a" + " \n" * (size // 2) + "b",
    "spaces": lambda size: "key |" + " " * size + "x",
    "a random mix": lambda size: "".join(rng.choices(PIECES, k=size // 2)),
}
RULES = {
    "masking": cn.mask,
    "a request's card": lambda text: RequestCard(request_event("ExitPlanMode", plan=text), "token").notice(),
    "Markdown": lambda text: cn.safe_markdown(cn.split_fences(text), cn.MAX_TABLES),
    "needs input": cn.find_request,
}


def milliseconds(rule, text):
    return 1000 * min(timeit.repeat(lambda: rule(text), number=1, repeat=3))


for name, rule in RULES.items():
    rows = {}
    for kind, make in TEXTS.items():
        rows[kind] = []
        for size in SIZES:  # a rule that is far from linear would not finish the next size
            rows[kind].append(milliseconds(rule, make(size)) if max(rows[kind], default=0) < 500 else float("inf"))
    slowest = max(rows, key=lambda kind: rows[kind][-1])
    steepest = max(rows, key=lambda kind: rows[kind][-1] / rows[kind][-2] if rows[kind][-2] < 1e9 else 1e9)
    times = " / ".join(f"{time:.1f}" for time in rows[slowest])
    growth = rows[steepest][-1] / rows[steepest][-2]
    print(f"{name:<18} slowest: {times} ms ({slowest}); steepest: {growth:.0f} times at 1 MB ({steepest})", flush=True)
    if "-v" in sys.argv:
        print(*(f"    {kind:<28} {' / '.join(f'{time:.1f}' for time in row)}" for kind, row in rows.items()), sep="\n")
