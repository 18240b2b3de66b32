"""Does for a session all that waits or could fail: takes the owner's words to it, and stops it."""

from __future__ import annotations

import re
import threading
import time
from pathlib import Path

import claude_notify as core
from callback_server import Requests, mode_name, run_logged, start_thread, wait_until
from claude_notify import Block, BlockKind, Json, mapping, note, open_clients, string
from claude_notify_bot.claude.channel import Channel
from claude_notify_bot.claude.launch import Launch, launch_for_run
from claude_notify_bot.claude.run import Run
from claude_notify_bot.claude.transcripts import progress_of, tasks_of_turn, turn_is_over
from claude_notify_bot.feishu.files import download
from claude_notify_bot.feishu.messages import Attachment
from claude_notify_bot.questions import Questions
from claude_notify_bot.reply import Errand, Fate, Reply
from claude_notify_bot.session import Session
from claude_notify_bot.sessions import Sessions
from claude_notify_bot.wording import say
from claude_notify_bot.world import Sighting

REPORT_SECONDS = 3  # for a run's own hook to take up the report of its turn
STOP_SECONDS = 1.5


def as_plain_prompt(text: str) -> str:
    """Claude Code takes no prompt that begins with a slash, so a leading path is set as code."""
    return re.sub(r"^/[!-_a-~]*", lambda path: f"`{path[0]}`", text)


def attachment_line(path: Path, attachment: Attachment) -> str:
    if attachment.name:
        return f"Attached: {path} (its name: {core.encode(attachment.name[:200]).decode()})"
    return f"Attached: {path}"


def output_block(text: object) -> list[Block]:
    if not string(text).strip():
        return []
    without_colours = re.sub(r"\x1b\[[0-9;]*m", "", string(text)[-3 * core.MAX_BODY_BYTES :])
    return [Block(BlockKind.MARKDOWN, core.mask(without_colours), limit=5000)]


def fate_of(answer: Json, lang: str) -> tuple[Fate, str]:
    """What a channel's answer to a prompt means, and why, if it did not enter."""
    if answer.get("is_lost"):
        return Fate.LOST, say(lang, "bridge_lost")
    if answer.get("has_moved"):
        return Fate.MOVED, ""
    if answer.get("was_cancelled"):
        return Fate.CANCELLED, ""
    if drop := string(mapping(answer.get("result")).get("drop")):
        return Fate.DECLINED, say(lang, "not_taken", core.short_line(drop, 200))
    if "error" in answer:
        return Fate.DECLINED, say(lang, "declined", core.short_line(str(answer["error"]), 300))
    return Fate.ENTERED, ""


def run_arguments(session: Session, mode: str) -> list[str]:
    if not session.is_new:
        return ["--resume", session.id, "--permission-mode", mode]
    if parent := session.parent:
        return ["--resume", parent.id, "--fork-session", "--session-id", session.id, "--permission-mode", mode]
    return ["--session-id", session.id]


def own_clients(session: Session, records: list[Json]) -> list[Json]:
    """The running Claude Codes that have it open, our own run among them."""
    pid = session.launch.pid
    return [each for each in records if each.get("sessionId", session.id if each["pid"] == pid else "") == session.id]


class Courier:
    """Every session's `World`."""

    def __init__(self, requests: Requests, questions: Questions) -> None:
        self.sessions = Sessions(self)
        self._requests, self._questions = requests, questions
        self._ticking: set[Session] = set()
        self._runs: dict[Run, str] = {}  # each with its session's id, also while it starts or lingers
        self._lock = threading.Lock()

    def now(self) -> float:
        return time.time()

    def runs(self) -> list[Run]:
        with self._lock:
            self._runs = {run: session_id for run, session_id in self._runs.items() if run.process.poll() is None}
            return list(self._runs)

    def _is_our_run(self, pid: int) -> bool:
        return any(run.tree.has(pid) for run in list(self._runs))

    def _is_open(self, session: Session, records: list[Json]) -> bool:
        """For a session that none of Claude Code's records names."""
        launch = session.launch
        # After a restart, its process id may be another program's.
        if session.has_ended or launch.environment is None or any(each["pid"] == launch.pid for each in records):
            return False
        if launch.pid:
            return core.is_alive(launch.pid) and not self._is_our_run(launch.pid)
        return launch.is_attended and time.time() < launch.as_of + core.DAY  # its process cannot be traced

    def sight(self, session: Session, records: list[Json] | None = None) -> Sighting:
        records = open_clients() if records is None else records
        own = own_clients(session, records)
        statuses = [each.get("status") for each in own if not self._is_our_run(each["pid"])]
        has_request = any(not each.event.field("agent_id") for each in self._requests.of_session(session.id))
        has_left = session.has_ended and session.launch.is_attended
        return Sighting(
            is_open=bool(statuses) or self._is_open(session, records),
            is_in_turn="busy" in statuses and not session.bridge and not turn_is_over(session.transcript),
            is_busy="busy" in statuses or (isinstance(session.run, Run) and session.run.has_tasks),
            is_in_dialog="waiting" in statuses or has_request,
            is_asking=not has_left and bool(self._questions.asked_at(session.id)),
            since=max((core.number(each.get("statusUpdatedAt")) / 1000 for each in own), default=0),
        )

    def watch_modes(self) -> None:
        """A terminal that goes on without its bridge can change its mode unseen."""
        unseen = [each for each in self.sessions.all() if each.launch.mode_is_live and each.launch.is_attended]
        unseen = [each for each in unseen if not (each.bridge or each.run)]
        records = open_clients() if unseen else []
        for session in unseen:
            if any(not self._is_our_run(each["pid"]) for each in own_clients(session, records)):
                session.lose_sight_of_mode()

    def learn_title(self, session: Session, *, again: bool = False) -> None:
        if again or not session.title:
            session.note_title(core.short_line(core.session_title(session.transcript), 40))

    def has_prompt_since(self, session: Session, when: float) -> bool:
        prompt = core.last_prompt(session.transcript, when, time.time())
        return prompt is not None and prompt.time > when

    def note_change(self, session: Session) -> None:
        self.sessions.store(session)
        with self._lock:
            if session.has_work and session not in self._ticking:
                self._ticking.add(session)
                start_thread(self._keep_ticking, session)

    def _keep_ticking(self, session: Session) -> None:
        while True:
            time.sleep(core.POLL_SECONDS)
            run_logged(session.tick)
            with self._lock:
                if not session.has_work:
                    self._ticking.discard(session)
                    return

    def fetch(self, session: Session, reply: Reply) -> None:
        def fetch_files() -> None:
            paths: list[Path] = []
            try:
                for attachment in reply.message.attachments:
                    paths.append(download(reply.owner.app, attachment, session.id, reply.lang))
            except Exception as error:  # it runs whole, or not at all
                for path in paths:
                    core.remove(path)
                reply.refuse(error)
            lines = "\n".join(map(attachment_line, paths, reply.message.attachments))
            session.note_prompt(reply, "\n\n".join(filter(None, [reply.text, lines])))

        start_thread(fetch_files)

    def fork(self, session: Session) -> Session:
        return self.sessions.add_new(session.launch, session.title, parent=session)

    def start_run(self, session: Session, reply: Reply) -> None:
        start_thread(self._start_run, session, reply, session.launch)

    def _start_run(self, session: Session, reply: Reply, launch: Launch) -> None:
        origin = session.parent if session.is_new else session  # the conversation that it goes on from
        try:
            source = launch._replace(transcript=(origin or session).launch.transcript)
            source = launch_for_run(source, reply.lang, resumes=origin is not None, forks=origin is not session)
            launch = source._replace(transcript=launch.transcript)
            run = self._new_run(session, launch, reply.lang)
        except Exception as error:
            why = core.describe_error(error)
            if origin:
                why = say(reply.lang, "at_the_desk", why, core.resume_command(origin.id, origin.launch.folder))
            session.note_no_run(reply, say(reply.lang, "not_run", why))
            return
        if "error" in (answer := run.await_start()):
            run.end()
            result = answer.get("exit") or {"is_error": True, "result": answer["error"]}
            session.note_no_run(reply, *self._report(session, reply, result))
        else:
            session.note_run(run, launch)

    def _new_run(self, session: Session, launch: Launch, lang: str) -> Run:
        for earlier in self.runs():
            if self._runs.get(earlier) == session.id:  # it only lingers for its background work
                earlier.end()
        run = Run(launch, session.id, run_arguments(session, launch.mode), session, lang)
        with self._lock:
            self._runs[run] = session.id
        return run

    def hand_over(self, session: Session, channel: Channel, reply: Reply, prompt: str) -> None:
        def on_answer(answer: Json) -> None:
            if "exit" in answer:
                reply.end(*self._report(session, reply, answer["exit"]))
            session.note_fate(reply, *fate_of(answer, reply.lang))

        def run_errand(errand: Errand) -> None:
            try:
                answer = errand.run(channel, prompt)
            except Exception as error:
                session.note_fate(reply, Fate.DECLINED, core.describe_error(error))
                return
            if answer is None:
                session.note_fate(reply, Fate.DONE)
            else:
                on_answer(answer)

        if reply.errand:
            start_thread(run_errand, reply.errand)
        else:
            channel.submit(session.id, as_plain_prompt(prompt), on_answer)

    def _remarks_on_run(self, session: Session, lang: str) -> str:
        """What its writer might not expect of a run that has just started, or ""."""
        configured = core.claude_setting(Path(session.launch.folder), "permissions", "defaultMode")[0]
        mode = session.launch.mode or string(configured) or "default"
        remarks = ""
        if session.is_new or session.is_narrowed or mode == "plan":
            remarks += say(lang, "in_mode", mode_name(mode, lang))
        if mode == "plan":
            remarks += say(lang, "stays_in_plan")
        if session.parent and self.sight(session.parent).is_open:
            remarks += say(lang, "forked")
        return remarks

    def acknowledge(self, session: Session, channel: Channel, reply: Reply, *, is_late: bool) -> None:
        line, remarks = say(reply.lang, "entered", session.name), ""
        if isinstance(channel, Run) and channel.is_at_first_prompt:
            remarks = self._remarks_on_run(session, reply.lang)
        if not is_late and (remarks or not reply.voice.has_spoken):
            tell = reply.voice.react if reply.is_plain and not remarks else reply.voice.tell
            tell(line + remarks)
        self._questions.close_answered(session.id, reply.received)
        if session.parent and session.is_new:  # what its terminal asks after this is not the fork's to answer
            self._questions.close_answered(session.parent.id, reply.received)

    def _report(self, session: Session, reply: Reply, result: Json) -> tuple[str, list[Block]]:
        """For a run's turn that none of our hooks has told of."""
        lang, output = reply.lang, output_block(result.get("result"))
        if result.get("is_error") and result.get("exit_code") != 0:
            line = say(lang, "run_failed", result.get("exit_code", 1))
        elif output and result.get("num_turns"):
            line = say(lang, "no_hook")
        else:
            line = say(lang, "no_answer")
        if lasting := session.parent if session.is_new else session:
            reply.voice.session = lasting.id
            output.append(note(core.say(lang, "pick_up", core.resume_command(lasting.id, lasting.launch.folder))))
        return line, [*output, *map(note, session.take_remarks())]

    def report_run(self, session: Session, reply: Reply, result: Json, turn_ends: int) -> None:
        turns = session.turns

        def is_past_crash() -> bool:
            """Then any turn's end is the next run's."""
            return "exit_code" in result and session.turns != turns

        def report() -> None:
            was_told = session.turn_ends != turn_ends
            if not was_told and wait_until(lambda: session.turn_ends != turn_ends or is_past_crash(), REPORT_SECONDS):
                was_told = not is_past_crash()
            if was_told:
                reply.voice.conclude_quietly()
            else:
                line, blocks = self._report(session, reply, result)
                reply.voice.conclude(line, *blocks)

        start_thread(report)

    def abort(self, session: Session, channel: Channel, lang: str) -> None:
        def abort() -> None:
            try:
                error = self._end_turn(session, channel, lang)
            except Exception as failure:
                error = core.describe_error(failure)
            session.note_aborted(core.short_line(error, 200))

        for request in self._requests.of_session(session.id):
            request.is_being_stopped = True
        start_thread(abort)

    def _end_turn(self, session: Session, channel: Channel, lang: str) -> str:
        """Why it has not stopped, or ""."""
        turns, began = session.turns, time.time()  # a prompt that waits begins the next turn at once

        def has_ended() -> bool:
            return not session.is_in_turn(channel) or session.turns != turns

        if session.is_in_turn(channel):
            error = channel.abort_turn(session.id).get("error") or say(lang, "no_sign")
            if not wait_until(has_ended, STOP_SECONDS):
                return str(error)
        # An aborted command only moves to the background, which its result in the transcript tells.
        wait_until(lambda: not progress_of(session.transcript).call, STOP_SECONDS / 2)
        for task_id, was_cut_off in tasks_of_turn(session.transcript, began).items():
            error = channel.stop_task(session.id, task_id).get("error")
            if error and was_cut_off:  # others may be long over
                return str(error)
        wait_until(lambda: not self.sight(session).is_in_dialog, STOP_SECONDS)
        # A request of the turn that has ended may only be slow to notice.
        if any(each.get("status") == "waiting" for each in own_clients(session, open_clients())):
            return say(lang, "panel_is_open")
        return ""
