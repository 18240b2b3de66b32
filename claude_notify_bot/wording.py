"""Every word that the bot says."""

import functools

import callback_server as server
import claude_notify as core

# Key: (zh, en).
WORDING = {
    "previous": ("上一页", "Previous page"),
    "next": ("下一页", "Next page"),
    "reveal": ("显示被遮住的内容", "Show what is hidden"),
    "sent_only_with": ("点「{}」才会把填写的内容发给 Claude", 'Claude gets what you write only with "{}"'),
    # Cards in the chat.
    "page": ("第 {} 页，共 {} 页", "Page {} of {}"),
    "line_goes_on": ("⚠️ 这一行还没完，下一页继续。", "⚠️ This line goes on on the next page."),
    "line_went_on": ("⚠️ 接上一页的最后一行：", "⚠️ The last line of the previous page goes on here:"),
    "read_on": ("每一页都显示过之后才能批准。", "It can be approved once every page has been shown."),
    "reveal_first": (
        "被 *** 遮住的部分可能影响执行结果。「显示被遮住的内容」会把这些文字发送给飞书，之后才能批准。",
        'What *** hides could matter. "Show what is hidden" sends that text to Feishu; then it can be approved.',
    ),
    "too_large": (
        "⚠️ 内容超过约 1 MB，聊天里无法完整显示，所以只能拒绝。要批准，请到终端。",
        "⚠️ Past the limit of about 1 MB for the chat, so here it can only be denied. To approve it, use the terminal.",
    ),
    "choose": ("请选择", "Choose"),
    "press": ("点一下，完成设置", "Press to finish the set-up"),
    "test_field": ("测试用的输入框，可以不填", "A test field; it may stay empty"),
    "try_a_message": ("再给我发一条 /help，确认消息也能收到。", "Now send me /help, to see that messages arrive too."),
    "setup_over": ("设置没有完成，请重新运行。", "The set-up was not finished. Run it again."),
    "moved": ("已移到下面的新卡片。", "Moved to a new card below."),
    "was_approved": ("已批准", "Approved"),
    "was_answered": ("已回答", "Answered"),
    "was_sent_back": ("已退回", "Sent back"),
    "was_moved": ("已移到下方", "Moved below"),
    "was_denied": ("已拒绝", "Denied"),
    "was_terminal": ("已在终端处理", "Answered in the terminal"),
    "was_expired": ("已过期", "Expired"),
    "was_over": ("已结束", "No longer waiting"),
    "you_chose": ("你选择了：{}", "You chose: {}"),
    "was_confirmed": ("已确认", "Confirmed"),
    "was_replied": ("已回复", "Replied"),
    "not_owner": ("只有这个应用的所有者可以作答。", "Only this app's owner can answer."),
    "not_here": (
        "{} 上找不到这个请求：它来自共用此应用的另一台电脑，或服务已重启。每台电脑应使用自己的应用。",
        "{} does not know this request: another computer shares this app, or the server restarted. "
        "Give each computer its own app.",
    ),
    "not_offered": ("这个请求不能这样作答。", "That is not on offer for this request."),
    "card_lost": (
        "这张卡片已过期，{} 上不再保留它的内容。完整内容见终端。",
        "{} no longer has this card's text: it is too old. The terminal has all of it.",
    ),
    "used": ("这张卡片已经用过，或已过期。", "This card has been used, or has expired."),
    # Receipts.
    "paired": ("已配对，请回到终端", "Paired. Back to the terminal"),
    "entered": ("已发给 {}", "Sent to {}"),
    "in_mode": ("，权限模式：{}", ", in {}"),
    "steering": (
        "已发给 {}，当前这一步结束后 Claude 就会看到。要立刻停下请发 /stop",
        "Sent to {}. Claude sees it once its current step ends; /stop ends that now",
    ),
    "recalled_late": (
        "撤回晚了：那条消息已经交给 Claude。要停下请发 /stop",
        "The recall came too late: Claude has that message. /stop ends its turn",
    ),
    "taken_over": (
        "{} 刚在终端里打开，这一轮已停止，以免对话分叉。你的下一条消息会进入那个终端",
        "{} was just opened in a terminal, so this turn was stopped, or the conversation would have split. "
        "Your next message enters that terminal",
    ),
    "took_over": (
        "从飞书发起的那一轮还没做完，已经停止。可以在这里接着做。",
        "A turn that was begun from Feishu was still running, and has been stopped. Go on with it here.",
    ),
    "no_reactions": (
        "应用缺少权限 {}，所以回执是文字而不是表情。在电脑上运行 setup --app 即可添加。",
        "The app lacks the scope {}, so receipts are text, not reactions. To add it, run setup --app on the computer.",
    ),
    "forked": (
        "。这个会话还开着，但没有加载插件，所以回复在它的分支里运行，终端看不到。"
        "要让回复进入终端：用 Claude Code 2.1.287 或更新版本，运行 install，再在会话里执行 /reload-plugins",
        ". The session is open without our plugin, so this runs in a fork that its terminal does not show. For replies "
        "to reach it: use Claude Code 2.1.287 or later, run install, then /reload-plugins in the session",
    ),
    "stays_in_plan": (
        "。要让它动手，请先发 /mode default",
        ". To let it start the work, send /mode default",
    ),
    "queued": (
        "已排队：{} 正忙或有对话框开着，结束后按顺序送入。/stop 会停止这一轮并取消排队",
        "Queued: {} is working or has a dialog open. Replies enter in order once that ends; /stop drops them",
    ),
    "answered_with": ("已作为回答发给 {}", "Sent to {} as your answer"),
    "command_done": ("已在 {} 执行 /{}", "In {}, /{} has run"),
    "no_hook": ("Claude 已答复", "Claude has answered"),
    "no_answer": ("运行已结束，但 Claude 没有答复", "The run ended, but Claude gave no answer"),
    "out_of_sight": (
        "处理这条消息时，机器人服务中断了。如果没有收到答复，请在电脑上运行：{}",
        "The server stopped while this ran. If no answer comes, run this at the desk: {}",
    ),
    "run_failed": ("Claude 运行失败或被中断（退出码 {}）", "Claude's run failed or was interrupted (exit code {})"),
    # Why a message did not run.
    "not_run": ("未执行：{}", "Not run: {}"),
    "at_the_desk": ("{}。回到电脑前继续：{}", "{}. To go on at the desk: {}"),
    "card_is_open": (
        "有张卡片还在等你，请用它的按钮或表单作答",
        "a card still waits for you: use its buttons or its form",
    ),
    "not_taken": (
        "Claude Code 没有接收（{}）。如果有人在终端按了 Esc，要等那里再输入一次之后它才会接收",
        "Claude Code did not take it ({}). After Esc in the terminal, it takes none until someone types there",
    ),
    "bridge_lost": (
        "与终端的连接断了，无法确认这条消息是否已送达",
        "Contact with the terminal was lost, so it is not known whether this entered",
    ),
    "declined": ("Claude Code 拒绝了：{}", "Claude Code declined: {}"),
    "no_such_command": (
        "聊天里没有 /{} 这个命令。/help 列出可用的命令",
        "the chat has no /{} for this session. /help lists the commands",
    ),
    "opens_panel": (
        "/{} 可能会在终端里打开面板或对话框，手机上无法操作",
        "/{} may open a panel or a dialog in the terminal, which the phone cannot answer",
    ),
    "clear_needs_terminal": (
        "/clear 只能用于开着的终端；用 /new 开始新会话",
        "/clear needs an open terminal; use /new",
    ),
    "arrived_late": (
        "这条消息迟到了 {}，如仍需要请重发",
        "this message arrived {} late. Send it again if you still mean it",
    ),
    "unsupported": (
        "只能转交文字、图片、文件和带文字的语音",
        "only text, pictures, files, and voice that Feishu has turned into text can be passed on",
    ),
    "file_too_large": ("有文件超过 {} MB", "a file is larger than {} MB"),
    "no_download": ("无法下载文件：{}", "a file could not be downloaded: {}"),
    "needs_scope": (
        "应用缺少权限 {}，在电脑上运行 setup --app 即可添加",
        "the app lacks the scope {}; run setup --app on the computer to add it",
    ),
    "cannot_catch_up": (
        "连接断开期间发来的消息取不回来：{}",
        "Messages that were sent while this computer was offline cannot be fetched: {}",
    ),
    "revoked": ("你已不是这个应用的所有者", "you are no longer this app's owner"),
    "dropped_by_stop": ("已被 /stop 取消", "/stop dropped it"),
    "unknown_card": (
        "这台电脑不知道那条消息属于哪个会话：它不是会话的卡片、已经太旧，或来自共用此应用的另一台电脑",
        "this computer knows no session for that message. It is not a session's card, is too old, "
        "or comes from another computer that shares this app",
    ),
    "lost": ("会话的记录已损坏", "the session's record is damaged"),
    "no_login": (
        "重启后要从登录 shell 取得环境，但 {} 没能在 {} 秒内给出",
        "after a restart the environment comes from your login shell, and {} gave none within {} seconds",
    ),
    "other_environment": (
        "重启后要从登录 shell 取得环境，但其中的 {} 与这个会话原来的不同，模型网关或限制可能会变",
        "after a restart the environment comes from your login shell, where {} is not as this session had it, "
        "so its model gateway or its limits might change",
    ),
    "other_host": ("这个会话在 {} 上，而机器人在 {} 上运行", "that session is on {}, and the bot runs on {}"),
    "forgotten": (
        "机器人所在的 {} 上没有那个会话的记录。回到电脑前继续：{}",
        "{}, where the bot runs, has no record of that session. To go on at the desk: {}",
    ),
    "overtaken": (
        "你后发的消息先到了，这条如仍需要请重发",
        "a later message of yours was acted on first. Send this again if you still mean it",
    ),
    "stops_later": (
        "Claude Code 还没有确认。已经交给它的消息一进入就会被停止",
        "Claude Code has not confirmed it. A message that it has already is stopped as soon as it enters",
    ),
    "form_declined": (
        "{} 要你填写表单（{}）。没有终端无法填写，已拒绝。",
        "{} asked for input ({}). With no terminal to give it in, that was declined.",
    ),
    "has_failed": ("出错停止", "failed"),
    "is_closed": ("已关闭", "closed"),
    "interrupted": ("服务停止时还没轮到这条消息。如仍需要请重发", "the server stopped before its turn. Send it again"),
    "unrecorded": ("状态目录无法写入，不能保证只运行一次", "the state folder cannot be written, so it might run twice"),
    "too_many": ("这个会话已有 {} 条回复在排队", "{} replies are already queued for this session"),
    "still_busy": ("会话一整天都没有空闲", "the session stayed busy for a day"),
    "no_folder": ("会话的目录已不存在", "the session's folder is gone"),
    "no_command": ("找不到 {}，请设置 CLAUDE_COMMAND", "{} was not found; set CLAUDE_COMMAND"),
    "no_options": (
        "读不到这个会话的启动参数或限制，无法保证权限不变宽",
        "the options that the session was started with could not be read, so its limits might be lost",
    ),
    "other_gateway": (
        "Claude Code 设置里的 {} 已经变了，对话会被发往另一个模型网关",
        "{} has changed in Claude Code's settings, so the conversation would go to another model gateway",
    ),
    # Commands.
    "hint": (
        "没有可以接收的会话。回复某张卡片即可继续它的会话，/new 开始新会话，/help 查看命令",
        "No session could take this. Reply to a card to continue its session, start one with /new, or see /help",
    ),
    "help": ("命令", "Commands"),
    "help_status": ("— 各个会话在做什么", "— what each live session is doing"),
    "help_sessions": ("— 最近的会话，选一个接着聊", "— recent sessions; choose one to talk to"),
    "help_stop": ("— 停止正在工作的会话", "— end the turn of the session that is working"),
    "help_new": ("[项目] 要做的事 — 开始新会话", "[project] what to do — start a session"),
    "help_mode": ("[模式] — 查看或切换权限模式", "[name] — show or change the permission mode"),
    "help_model": ("模型名 — 切换模型", "name — change the model"),
    "help_file": ("路径 — 把会话目录里的文件发到手机", "path — send a file from the session's folder"),
    "help_diff": ("— 查看未提交的改动；没有则显示本次会话的提交", "— a session's uncommitted changes, or its commits"),
    "help_mute": ("[30分钟|2小时|1天] — 静音，默认 2 小时", "[30m|2h|1d] — no cards for a while; 2h by default"),
    "help_unmute": ("— 结束静音", "— end the mute"),
    "help_help": ("— 显示本帮助", "— this list"),
    "help_rest": (
        "直接发消息，会发给聊天里最近提到的会话；回复某条消息可以指定会话。"
        "/compact、/clear 和你自己的命令会转交给 Claude Code。",
        "Just type to talk to the session that the chat was last about, or reply to a message to choose its session. "
        "/compact, /clear and your own commands go to Claude Code.",
    ),
    "no_such_mode": ("聊天里只能选这些模式：{}", "the chat offers only these modes: {}"),
    "mode_is": ("{} 的权限模式：{}", "{} is in {}"),
    "mode_changed": ("{} 已切换到{}", "{} is now in {}"),
    "mode_unconfirmed": ("已让 {} 切换到{}，但它还没有确认", "{} was told to change to {}, but has not confirmed it"),
    "mode_on_open": (
        "终端会话只能在批准请求时切换模式。请在下面的请求里点切换到「{}」的按钮",
        "A terminal changes its mode only with an approval. The request below has a button for {}",
    ),
    "mode_on_next": (
        "终端会话只能在批准请求时切换模式。下次请求权限时，卡片上会有切换到「{}」的按钮",
        "A terminal changes its mode only with an approval. Its next request will have a button for {}",
    ),
    "no_auto_mode": (
        "自动模式被设置禁用了，或者这个项目还没在电脑上用过它",
        "a setting disables auto mode, or no session of this project has been seen in it",
    ),
    "model_usage": ("请写成 /model 模型名，如 /model sonnet", "write /model and a name, such as sonnet"),
    "model_changed": ("{} 已切换到模型 {}", "{} now uses the model {}"),
    "model_saved": ("。Claude Code 也把它存成了新会话的默认模型", ". Claude Code has also saved it as your default"),
    "needs_mod": (
        "{} 的终端没有加载插件，请在那里操作",
        "the terminal of {} has not loaded our plugin, so do that there",
    ),
    "file_usage": ("请写成 /file 路径", "write /file and a path"),
    "not_sent": ("没有发送：{}", "Not sent: {}"),
    "no_such_file": ("会话的目录里没有文件 {}", "the session's folder has no file {}"),
    "file_is_empty": ("文件是空的", "the file is empty"),
    "really_send": ("确定要发送吗？", "Really send it?"),
    "may_be_secret": (
        "{} 可能含有密钥。文件会原样上传到飞书，不做遮盖。",
        "{} may hold a secret. A file is uploaded to Feishu as it is, with nothing masked.",
    ),
    "send_unmasked": ("仍然原样发送", "Send it unmasked"),
    "refresh": ("刷新", "Refresh"),
    "as_of": ("更新于 {}", "As of {}"),
    "is_halted": (
        "已在终端按 Esc，要在那里输入一次才会再接收消息",
        "stopped by Esc; takes no reply until someone types there",
    ),
    "context_use": ("上下文 {:.0f}%", "context {:.0f}%"),
    "five_hour_use": ("5 小时额度 {:.0f}%", "5-hour limit {:.0f}%"),
    "seven_day_use": ("每周额度 {:.0f}%", "weekly limit {:.0f}%"),
    "cost": ("约 ${:.2f}", "about ${:.2f}"),
    "recent": ("最近的会话", "Recent sessions"),
    "choose_session": ("选一个会话，查看它最后的答复并接着聊。", "Choose one to see its last answer, and talk to it."),
    "ago": ("{}前", "{} ago"),
    "you_answered": ("你的回答：{}", "Your answer: {}"),
    "no_such_project": (
        "没有叫「{}」的项目，所以上面的话会整句发给 Claude。只有运行过会话的项目才能选。",
        'No project is named "{}", so Claude gets all of these words. '
        "Only projects where a session has run are offered.",
    ),
    "muted": ("已静音 {}，/unmute 恢复", "Muted for {}; /unmute ends that"),
    "unmuted": ("已恢复通知", "Cards are on"),
    "mute_usage": ("未静音：请写成 /mute 30分钟、2小时 或 1天", "Not muted: write /mute 30m, 2h or 1d"),
    "which_session": ("发给哪个会话？", "Which session?"),
    "which_project": ("在哪个项目里开始？", "In which project?"),
    "words_decide_nothing": ("请点按钮审批。你写的是：{}", "Only a button decides. You wrote: {}"),
    "revise_with_words": ("按这些意见退回修改", "Send back with these words"),
    "deny_with_words": ("拒绝，并把这些话告诉 Claude", "Deny, with these words as the reason"),
    "new_usage": ("请写成 /new [项目] 要做的事", "write /new [project] what to do"),
    "no_projects": (
        "最近 14 天没有项目运行过会话。请先在电脑上的项目里用一次 Claude Code",
        "no session has run in any project in the last 14 days. Use Claude Code in one on the computer first",
    ),
    "has_stopped": ("已停止：{}", "Stopped: {}"),
    "nothing_runs": ("没有正在工作的会话", "No session is working"),
    "not_working": ("{} 当前空闲", "{} has no turn running"),
    "cannot_stop": (
        "无法从这里停止 {}：它没有通过插件连上来。请到它的终端按 Esc",
        "{} cannot be stopped from here: it is not connected through our plugin. Press Esc in its terminal",
    ),
    "not_stopped": ("{} 还没有停下来：{}", "{} has not stopped: {}"),
    "panel_is_open": (
        "终端里开着面板或对话框，只能在那里关闭",
        "a panel or dialog is open that only its terminal can close",
    ),
    "no_sign": ("Claude Code 没有确认", "Claude Code did not confirm it"),
    "sessions": ("会话", "Sessions"),
    "no_sessions": ("没有开着的会话。", "No session is open."),
    "waits_permission": ("等你批准", "waiting for an approval"),
    "waits_plan": ("等你批准计划", "waiting for a plan's approval"),
    "waits_question": ("等你回答", "waiting for an answer"),
    "waits_dialog": ("终端里有对话框", "waiting in a dialog"),
    "waits_reply": ("等你回复", "waiting for a reply"),
    "works": ("工作中", "working"),
    "idles": ("空闲", "idle"),
    "is_muted": ("静音中，还剩 {}。", "Muted for another {}."),
    "undelivered": ("有 {} 条消息还没送达。", "Messages not delivered yet: {}."),
    "stop_button": ("停止", "Stop"),
    "show_request": ("查看请求", "Show the request"),
    "show_answer": ("查看答复", "Show the answer"),
    "changes": ("改动", "Changes"),
    "no_changes": ("没有改动。", "There are none."),
    "commits": (
        "已跟踪的改动都已提交。会话开始以来的提交：",
        "All that git tracks is committed. Since the session began:",
    ),
    "untracked": ("未跟踪", "untracked"),
    "binary": ("二进制", "binary"),
    "submodule": ("子模块", "submodule"),
    "filtered": ("由 Git 过滤器处理", "filtered"),
    "encrypted": ("加密文件", "encrypted"),
    "no_longer_tracked": ("不再跟踪", "no longer tracked"),
    "credentials": ("可能含有密钥", "credentials"),
    "outside": ("在会话目录之外", "outside"),
    "not_compared": (
        "有 {} 个由 Git 过滤器处理的文件动过但大小没变，未作比较。",
        "Filtered files that were touched but kept their size, and so were not compared: {}.",
    ),
    "changes_total": ("{} 个文件，+{} -{}", "Files: {}, +{} -{}"),
    "diff_too_large": ("改动超过 1 MB，只显示摘要。", "The diff is larger than 1 MB, so only its summary is shown."),
    "git_failed": ("git 失败：{}", "git failed: {}"),
}
say = functools.partial(core.say, wording={**server.WORDING, **WORDING})
