"""Whether a final message asks for something. The cases were written, and labelled, by a model."""

import pytest

import claude_notify as cn

SPEC_KEYWORDS = (
    "?|？|要不要|是否|可以吗|怎么样|如何|什么|哪个|吗|呢|确认|选择|输入|告诉我|need|want|should|would you|can you"
    "|please|let me know|confirm|choose|select|prefer|approve|accept|reject"
)


@pytest.mark.parametrize("keyword", SPEC_KEYWORDS.split("|"))
def test_any_keyword_in_one_sentence_needs_input(keyword):
    assert cn.find_request(f"Step two: {keyword.capitalize()}")


@pytest.mark.parametrize(
    ("message", "request_"),
    [
        ("Tests pass. Want me to push?", "Want me to push?"),
        ("Done.\n\nWhich one suits you?\n\n1. Redis\n2. SQLite", "Which one suits you?"),
        ("Two things:\n\n1. Keep the old API?\n2. Drop Python 3.8?", "Drop Python 3.8?"),
        ("It is built. **Should I ship it?** That takes a minute.", "**Should I ship it?**"),
        ("I cannot log in. Please run this:\n\n```\ngh auth login\n```", "Please run this:"),
        ("Merged. I can tag a release if you'd like.", "I can tag a release if you'd like."),
        ("Both work. Let me know which you prefer.", "Let me know which you prefer."),
        ("迁移脚本写好了。现在执行吗？", "现在执行吗？"),
        ("缺少数据库地址。请提供连接串。", "请提供连接串。"),
        ("I need you to rotate the key.\n\nIt leaked.\n\nThe rest is done.", "I need you to rotate the key."),
        (
            "Done. Delete it, or is there anything else that uses it?",
            "Delete it, or is there anything else that uses it?",
        ),
        ("Ready. Let me know if you want me to push anything.", "Let me know if you want me to push anything."),
        ("It is green. OK to deploy? (yes/no)", "OK to deploy?"),
        ("Which one?\n\n**Option A:** x\n\n**Option B:** y\n\n**Option C:** z", "Which one?"),
        ("Left to do:\n\n- Please add the key\n- Restart", "Please add the key"),
        ("It expired. Log in and I'll continue.", "Log in and I'll continue."),
        ("Draft:\n```md\n# T\n```sh\nls\n```\n```\nShall I save it? It is short.", "Shall I save it?"),
        ("写好了。是否继续？继续会删除旧表。", "是否继续？"),
        ("方案如上。如果有问题请指出，没问题我就开始，可以吗？", "如果有问题请指出，没问题我就开始，可以吗？"),
        ("已按你选择的方案完成。\n\n如需调整请告诉我。", ""),
        ("Fixed it. The build should pass now, and users need no migration.", ""),
        ("Why did it fail? The cache was stale. It is cleared now.", ""),
        ("Added `user?.name` and https://example.com/?a=1 to the page.", ""),
        ('Done. The dialog now says "Delete this file?"', ""),
        ("Done.\n\n```python\ninput('Continue?')\n```", ""),
        ("Done.\n\n| Check | OK? |\n|---|---|\n| lint | yes |", ""),
        ("## What changed?\n\nThe parser is faster.", ""),
        ("All merged. Let me know if you have any questions.", ""),
        ("All merged. Is there anything else I can do?", ""),
        ("已修复输入框的选择逻辑。如有问题随时告诉我。", ""),
        ("", ""),
    ],
)
def test_needs_input(message, request_):
    assert cn.find_request(message) == request_


REPORT = "I changed the handler, and the tests pass.\n\n"
CHINESE_REPORT = "已经改好了处理函数，测试通过。\n\n"
HANDS_OVER = [
    "Try again now.",
    "Try the login once more and see if the error is gone.",
    "Give it another shot.",
    "That should fix it. Try it out.",
    "Refresh the page and check the header.",
    "Hard refresh and the new styles should show.",
    "Restart the dev server, then open the dashboard again.",
    "Reload the extension and see whether the icon appears.",
    "Run this in your terminal:\n\n```\ngcloud auth login\n```",
    "Run `npm login`, then I'll publish.",
    "I can't run sudo here. Run `sudo make install` yourself and paste the output.",
    "Open this link to authorize the app: https://a.example/device",
    "Open https://a.example/device and enter the code ABCD-1234.",
    "Go to the settings page and add the token, then I can continue.",
    "You'll need to approve the deployment in the console first.",
    "Check whether the banner still shows on your phone.",
    "Have a look at the preview.",
    "Test it on your device and report what you see.",
    "Send me the stack trace when it happens again.",
    "I'll wait for your go-ahead before merging.",
    "Pausing here until the migration has been reviewed.",
    "I'll hold off on the deploy.",
    "Ready when you are.",
    "Once you've added the key, I'll rerun the suite.",
    "I won't push until you say so.",
    'Just say "continue" when the backup is done.',
    "Type `go` to start the next phase.",
    "Standing by for the results.",
    "Waiting for the test results from your side.",
    "It is ready for your review.",
    "Clear your browser cache and reload.",
    "Rebuild the app and test on the simulator.",
    "Now start the dev server and open the page.",
    "Hit the endpoint again and check the logs.",
    "Set `STRIPE_KEY` in your `.env` and run it again.",
    "I need the API key to go on.",
    "I can't proceed without the credentials.",
    "I'll stop here so you can review the diff.",
    "I'd like your approval before deleting these files.",
    "I can also update the docs if that's useful.",
    "Up to you which one we take.",
    "Just say go.",
]
HANDS_OVER_IN_CHINESE = [
    "请刷新页面。",
    "请重启服务后再次登录。",
    "请在终端运行下面的命令。",
    "现在再试一次。",
    "刷新一下浏览器，应该就好了。",
    "你重新登录试试。",
    "打开这个链接完成授权：https://a.example/device",
    "重启后看看还有没有报错。",
    "麻烦你把日志发过来。",
    "等你确认后再部署。",
    "你登录之后我继续。",
    "配置好了说一声。",
    "我先暂停，备份做完再继续。",
    "回复「继续」即可开始下一步。",
    "可以测试一下了。",
    "你先确认下方案，没问题我就开始。",
    "确认无误后我开始实施。",
    "得你来执行这条命令。",
    "清一下缓存再打开。",
    "没有密钥我无法继续。",
    "跑一下这个命令，把结果发我。",
    "可以的话我就提交了。",
]
ONLY_REPORTS = [
    "The job will try again after a minute.",
    "Restart logic now lives in `supervisor.py`.",
    "Refresh tokens are rotated on each use.",
    "The script waits until the port is open.",
    "You can run it with `make dev`.",
    "Run time fell from 40 s to 9 s.",
    "I tried again with a clean cache, and it passed.",
    "Open files are now closed on every path.",
    "The worker pauses when the queue is empty.",
    "Please note that the old flag is gone.",
    "Users who log in and refresh keep their session.",
    "请求失败时会自动重试。",
    "申请流程已经简化。",
    "我试了一下，没有问题。",
    "刷新令牌现在每次都会轮换。",
    "请注意旧参数已移除。",
    "无需你做任何操作。",
    "Fixed the cache and reran the suite.",
    "The page reloads and then shows the new data.",
    "If the build fails again, the log will say why.",
    "I needed the lock file to be regenerated, so I did that.",
    "Waiting for the CI run to finish.",
    "后台任务还在运行，完成后我会汇报。",
]


@pytest.mark.parametrize("ending", HANDS_OVER + HANDS_OVER_IN_CHINESE)
def test_handing_the_user_an_action_or_pausing_needs_input(ending):
    assert cn.find_request((REPORT if ending.isascii() else CHINESE_REPORT) + ending)


@pytest.mark.parametrize("ending", ONLY_REPORTS)
def test_the_same_words_in_a_report_do_not(ending):
    assert cn.find_request((REPORT if ending.isascii() else CHINESE_REPORT) + ending) == ""


def test_a_long_message_may_be_cut_at_a_line_of_blanks():
    ending = "\t\n" + "word " * 797 + "\nGo on, then?"
    assert len(ending) == 4000
    assert cn.find_request("Done.\n" + ending) == "Go on, then?"
