"""Takes the owner's words into a session, and stops it."""

from __future__ import annotations

import os
import queue
import re
import time
from pathlib import Path

import claude_notify as core
from callback_server import start_thread, wait_until
from claude_notify import Block, BlockKind, Deadline, Json, Problem, mapping, note, string
from claude_notify_bot.claude.bridge import Bridge
from claude_notify_bot.claude.channel import Channel
from claude_notify_bot.claude.clients import open_clients
from claude_notify_bot.claude.launch import Launch, mode_for_run, obstacle
from claude_notify_bot.claude.run import Run
from claude_notify_bot.claude.transcripts import running_tool, tasks_of_turn
from claude_notify_bot.reply import Reply
from claude_notify_bot.session import Session
from claude_notify_bot.sessions import Sessions
from claude_notify_bot.wording import say

MAX_QUEUED_REPLIES = 20
RECEIPT_SECONDS = 1.5  # for a reply to enter before we say that it waits
REPORT_SECONDS = 3  # for a run's own hook to take up the report of its turn
STOP_SECONDS = 1.5
COMMAND = r"(?s)/(?P<name>[A-Za-z][\w:-]*)(?:\s+(?P<arguments>.*))?"


def as_plain_prompt(text: str) -> str:
    """Claude Code takes no prompt that begins with a slash, so a leading path is set as code."""
    return re.sub(r"^/[!-_a-~]*", lambda path: f"`{path[0]}`", text)


def command_in(prompt: str, channel: Channel, lang: str) -> tuple[str, str, bool]:
    """Its name, its arguments, and whether it is the user's own; no name for words that only begin with a path."""
    if not (found := re.fullmatch(COMMAND, prompt, re.ASCII)):
        return "", "", False
    name, commands = found["name"], channel.commands()
    if name in commands:
        return name, found["arguments"] or "", commands[name]
    if os.path.exists(f"/{name}"):
        return "", "", False
    raise Problem(say(lang, "no_such_command", name))


def result_of(answer: Json, lang: str) -> Json:
    """Raises Problem if Claude Code declined the order."""
    result = mapping(answer.get("result"))
    if drop := string(result.get("drop")):
        raise Problem(say(lang, "not_taken", core.short_line(drop, 200)))
    if "error" in answer:
        raise Problem(say(lang, "declined", core.short_line(str(answer["error"]), 300)))
    return result


def output_block(text: object) -> list[Block]:
    if not string(text).strip():
        return []
    without_colours = re.sub(r"\x1b\[[0-9;]*m", "", string(text)[-3 * core.MAX_BODY_BYTES :])
    return [Block(BlockKind.MARKDOWN, core.mask(without_colours), limit=5000)]


class Courier:
    """Takes the owner's replies into their sessions, each session's in order."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def submit(self, session: Session, reply: Reply) -> None:
        reply.session = session.id
        with session.lock:
            if (ahead := len(session.replies)) >= MAX_QUEUED_REPLIES:
                reply.refuse(say(reply.lang, "too_many", ahead))
                return
            reply.if_we_die(say(reply.lang, "not_run", say(reply.lang, "interrupted")))
            if ahead:
                self._say_queued(session, reply)
            else:
                start_thread(self._work_through, session)
            session.replies.append(reply)

    def start_session(self, model: Session, reply: Reply) -> None:
        """A new one in the project of `model`, as a plain `claude` there would be."""
        session = self._new_session(model, model.launch._replace(options=[], folder=str(model.settings.project)))
        session.title = reply.text
        self.submit(session, reply)

    def _new_session(self, model: Session, launch: Launch) -> Session:
        import uuid

        session_id = str(uuid.uuid4())
        transcript = str(model.transcript.with_name(f"{session_id}.jsonl"))
        session = self._sessions.add(session_id, launch._replace(transcript=transcript, pid=0), model.settings)
        session.is_new = True
        return session

    def _say_queued(self, session: Session, reply: Reply) -> None:
        if not reply.has_receipt:
            reply.tell(say(reply.lang, "queued", session.name))

    def _work_through(self, session: Session) -> None:
        while True:
            with session.lock:
                reply = session.replies[0]
            try:
                self._see_through(session, reply)
            except Exception as error:
                reply.refuse(error)
            with session.lock:
                session.replies.popleft()
                if not session.replies:
                    return

    def _wait_until_free(self, session: Session, reply: Reply) -> None:
        patience = Deadline(time.time() + core.DAY)
        while session.is_busy() and not reply.is_withdrawn:
            if not patience.left():
                raise Problem(say(reply.lang, "still_busy"))
            if time.time() > session.last_turn_end + RECEIPT_SECONDS:  # a turn outlasts its card by moments
                self._say_queued(session, reply)
            session.changed.wait(2 * core.POLL_SECONDS)
            session.changed.clear()

    def _see_through(self, session: Session, reply: Reply) -> None:
        prompt = "" if reply.is_withdrawn else reply.prompt()
        if not session.current_fork():
            self._wait_until_free(session, reply)
        if session.bridge and not reply.is_withdrawn:  # in case the terminal has moved to another conversation
            session.bridge.ask({"do": "report"}, 2)
            self._wait_until_free(session, reply)
        if seconds := session.parting.left():  # or a terminal that is closing would count as one without the mod
            wait_until(lambda: session.bridge or not session.is_open(open_clients()), seconds)
        if reply.is_withdrawn:
            reply.conclude_quietly()
        elif not reply.owner.current():
            raise Problem(say(reply.lang, "revoked"))
        elif bridge := session.bridge:
            self._through_bridge(session, bridge, reply, prompt)
        elif fork := session.current_fork():
            self.submit(fork, reply)
        elif session.is_open(open_clients()):
            self._check(session, reply)
            session.fork = self._new_session(session, session.launch)
            session.fork.parent, session.fork.title = session, session.title
            self.submit(session.fork, reply)
        else:
            self._through_run(session, reply, prompt)

    def _through_bridge(self, session: Session, bridge: Bridge, reply: Reply, prompt: str) -> None:
        lang, name_before = reply.lang, session.name
        name, arguments, is_own = command_in(prompt, bridge, lang)
        if name and not is_own and name not in ("compact", "clear"):
            raise Problem(say(lang, "opens_panel", name))
        order = {"do": "submit", "text": as_plain_prompt(prompt)}
        if name:
            order = {"do": "command", "command": name, "args": arguments}
        starts_turn = is_own or not name
        session.is_chat_turn = starts_turn
        reply.if_we_die(say(lang, "bridge_lost"))
        reply.is_handed_over = True
        pending = bridge.send({**order, "session": session.id})
        try:
            answer = pending.get(timeout=RECEIPT_SECONDS if starts_turn else None)
        except queue.Empty:
            self._say_queued(session, reply)
            answer = pending.get()
        if answer.get("is_lost"):
            reply.conclude(say(lang, "bridge_lost"))
            return
        if "error" in answer or mapping(answer.get("result")).get("drop"):
            session.is_chat_turn = False
        result = result_of(answer, lang)
        if not starts_turn:
            reply.session = bridge.session
            reply.conclude(say(lang, "command_done", name_before, name), *output_block(result.get("text")))
            return
        if reply.is_withdrawn:  # while it waited inside Claude Code
            wait_until(lambda: bridge.is_in_turn, STOP_SECONDS)
            reply.conclude(self._end_turn(session, lang, had_replies=True))
            return
        session.close_answered_questions(reply.received)
        if not reply.has_receipt:
            reply.tell(say(lang, "entered", name_before))
        reply.conclude_quietly()

    def _check(self, session: Session, reply: Reply) -> None:
        if not (why := obstacle(session.launch, reply.lang)):
            return
        if not session.is_new:
            why = say(reply.lang, "at_the_desk", why, core.resume_command(session.id, session.launch.folder))
        raise Problem(why)

    def _start_run(self, session: Session, reply: Reply) -> Run:
        self._check(session, reply)
        if session.run and session.run.is_open:  # it only lingers for its background work, and would count as a client
            session.run.process.terminate()
            session.run.process.wait()
        launch, parent = session.launch, session.parent
        if not session.is_new:
            mode = mode_for_run(launch, forks=False)
            arguments = ["--resume", session.id, "--permission-mode", mode]
        elif parent:
            mode, session.forked_at = mode_for_run(parent.launch, forks=True), time.time()
            arguments = ["--resume", parent.id, "--fork-session", "--session-id", session.id, "--permission-mode", mode]
        else:
            mode, arguments = "", ["--session-id", session.id]
        session.launch = launch._replace(mode=mode, mode_is_live=True, pid=0)
        session.run = Run(launch, session.id, arguments)
        return session.run

    def _run_command(self, session: Session, run: Run, reply: Reply, name: str, arguments: str) -> None:
        """Claude Code's own commands, but for /compact, which goes in as a prompt."""
        if name == "clear":
            raise Problem(say(reply.lang, "clear_needs_terminal"))
        if name != "model" or not re.fullmatch(r"\w[!-~]*", arguments):
            raise Problem(say(reply.lang, "opens_panel", name))
        result_of(run.ask({"subtype": "set_model", "model": arguments}), reply.lang)
        # The choice lasts only as long as this run, so the next one is started with it. The last --model counts.
        session.launch = session.launch._replace(options=[*(session.launch.options or []), "--model", arguments])
        reply.conclude(say(reply.lang, "command_done", session.name, f"model {arguments}"))

    def _receipt(self, session: Session, lang: str) -> str:
        configured = core.claude_setting(Path(session.launch.folder), "permissions", "defaultMode")[0]
        mode = session.launch.mode or string(configured) or "default"
        receipt = say(lang, "running", session.name, mode)
        if mode == "plan":
            receipt += say(lang, "stays_in_plan")
        if session.parent and session.parent.is_open(open_clients()):
            receipt += say(lang, "forked")
        return receipt

    def _through_run(self, session: Session, reply: Reply, prompt: str) -> None:
        lang, run = reply.lang, session.run
        if not (run and run.takes_prompts):
            run = self._start_run(session, reply)
        name, arguments, is_own = command_in(prompt, run, lang)
        if name and not is_own and name != "compact":
            self._run_command(session, run, reply, name, arguments)
            return
        pick_up = core.resume_command(session.id, session.launch.folder)
        reply.if_we_die(say(lang, "out_of_sight", pick_up))
        if name != "compact":
            if session.is_new or not reply.has_receipt:
                reply.tell(self._receipt(session, lang))
            session.close_answered_questions(reply.received)
            if session.parent and session.is_new:  # what its terminal asks after this is not the fork's to answer
                session.parent.close_answered_questions(reply.received)
        previous_end = session.last_turn_end
        result = run.submit(prompt if name else as_plain_prompt(prompt)).get()
        session.is_new = session.is_new and session.last_turn_end == previous_end and not session.transcript.exists()
        if run.has_compacted and name == "compact":
            reply.conclude(say(lang, "command_done", session.name, name))
        elif wait_until(lambda: reply.is_withdrawn or session.last_turn_end != previous_end, REPORT_SECONDS):
            reply.conclude_quietly()
        else:
            self._report_run(session, reply, result)

    def _report_run(self, session: Session, reply: Reply, result: Json) -> None:
        """For a turn that none of our hooks has told of."""
        lang, output = reply.lang, output_block(result.get("result"))
        if result.get("is_error") and result.get("exit_code") != 0:
            line = say(lang, "run_failed", result.get("exit_code", 1))
        elif output and result.get("num_turns"):
            line = say(lang, "no_hook")
        else:
            line = say(lang, "no_answer")
        lasting = session.parent if session.is_new else session
        if lasting:
            reply.session = lasting.id
            output.append(note(core.say(lang, "pick_up", core.resume_command(lasting.id, lasting.launch.folder))))
        reply.conclude(line, *output)

    def _drop_replies(self, session: Session) -> None:
        with session.lock:
            for index, reply in enumerate(session.replies):
                is_running = index == 0 and session.run and session.run.is_in_turn
                if not (is_running or reply.is_handed_over or reply.is_withdrawn):
                    reply.tell(say(reply.lang, "not_run", say(reply.lang, "dropped_by_stop")))
                reply.is_withdrawn = True
        session.changed.set()

    def stop(self, session: Session, lang: str) -> str:
        """Drop its replies and end its turn, with what the turn has started. Returns what came of that."""
        had_replies = bool(session.replies)
        self._drop_replies(session)
        if fork := session.current_fork():
            return self.stop(fork, lang)
        return self._end_turn(session, lang, had_replies=had_replies)

    def _end_turn(self, session: Session, lang: str, *, had_replies: bool) -> str:
        channel = session.channel
        is_working = session.has_status(open_clients(), "busy", "waiting")
        if not (is_working or (channel and channel.is_in_turn)):
            return say(lang, "has_stopped" if had_replies else "not_working", session.name)
        if not channel:
            return say(lang, "cannot_stop", session.name)
        if channel.is_in_turn:
            error = channel.abort_turn().get("error") or say(lang, "no_sign")
            if not wait_until(lambda: not channel.is_in_turn, STOP_SECONDS):
                return say(lang, "not_stopped", session.name, core.short_line(str(error), 200))
        # An aborted command only moves to the background, which its result in the transcript tells.
        wait_until(lambda: not running_tool(session.transcript), STOP_SECONDS / 2)
        for task_id, was_cut_off in tasks_of_turn(session.transcript).items():
            if (error := channel.stop_task(task_id).get("error")) and was_cut_off:  # others may have ended long ago
                return say(lang, "not_stopped", session.name, core.short_line(str(error), 200))
        if not wait_until(lambda: not session.has_status(open_clients(), "waiting"), STOP_SECONDS / 2):
            return say(lang, "not_stopped", session.name, say(lang, "panel_is_open"))
        return say(lang, "has_stopped", session.name)
