"""`sandbank questions`, `approve`, `deny` and `answer`."""

import re
import secrets
import shlex
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandbank_agent import Conflict, NotFound

from ...errors import SupervisorError
from ..terminal import escaped, json_text, local_time, print_json_lines, print_outcome
from .common import AsJson, OptionalSession, Relay, SessionId, changing, found
from .reading import read_all

if TYPE_CHECKING:
    from sandbank_agent import Client

    from ...policy.questions import OpenQuestion

QuestionId = Annotated[
    str, typer.Argument(metavar="ID", help="The question's id, from `sandbank questions`.")
]


def questions(
    session: OptionalSession = None, as_json: AsJson = False, relay: Relay = None
) -> None:
    """List the approvals, plans and questions that are waiting for you."""
    from ...policy.questions import OpenQuestion, waits_for_person
    from ...redaction import Redactor

    redactor = Redactor.of_this_process()
    with found(session, relay) as place, place.opened() as (client, access):
        rows = _rows(client) if place.live and not access.is_copy else ()
        waiting = [OpenQuestion.from_row(row, redactor) for row in rows if waits_for_person(row)]
        if as_json:
            print_json_lines(map(asdict, waiting))
        else:
            blocks = ("\n".join(_lines(question, place.id)) for question in waiting)
            print("\n\n".join(blocks) or "Nothing is waiting for you.")


def approve(
    session: SessionId,
    id: QuestionId,
    always: Annotated[
        bool, typer.Option("--always", help="Also allow every later call of this tool in the run.")
    ] = False,
    as_json: AsJson = False,
    relay: Relay = None,
) -> None:
    """Approve a tool call or a plan."""
    from ...policy import Decision
    from ...policy.questions import as_reply

    def decide(question: "OpenQuestion") -> tuple[Any, str]:
        _require(question, "approval", "plan")
        if always and question.kind == "plan":
            raise SupervisorError("--always is for a tool call. Each plan needs its own approval.")
        later = ", and every later call of that tool in this run" if always else ""
        return as_reply(Decision(True, always=always)), f"Approved {_subject(question)}{later}."

    _settle(session, relay, id, as_json, decide)


def deny(
    session: SessionId,
    id: QuestionId,
    reason: Annotated[
        str | None,
        typer.Argument(metavar="REASON", help="Your reason, which is passed to the agent."),
    ] = None,
    as_json: AsJson = False,
    relay: Relay = None,
) -> None:
    """Refuse a tool call or a plan, or decline to answer a model's question."""
    from ...policy import Decision
    from ...policy.questions import as_reply

    def decide(question: "OpenQuestion") -> tuple[Any, str]:
        _require(question, "approval", "plan", "ask")
        return as_reply(Decision(False, reason)), f"Refused {_subject(question)}."

    _settle(session, relay, id, as_json, decide)


def answer(
    session: SessionId,
    id: QuestionId,
    value: Annotated[
        str,
        typer.Argument(
            metavar="VALUE", help="The answer, as JSON or text. Use - to read standard input."
        ),
    ],
    raw: Annotated[
        bool, typer.Option("--raw", help="Send VALUE as text, even if it is valid JSON.")
    ] = False,
    as_json: AsJson = False,
    relay: Relay = None,
) -> None:
    """Answer a question.

    If a model asked the question with its AskUser tool, give an option's number or your own words.
    """
    from sandbank_agent.cli import read_value

    def decide(question: "OpenQuestion") -> tuple[Any, str]:
        _require(question, "ask", "message")
        reply = read_value(value, raw)
        if question.kind == "ask":
            reply = {"answers": _answers(question, reply)}
        return reply, f"Answered {_subject(question)}."

    _settle(session, relay, id, as_json, decide)


def _settle(
    session: str,
    relay: str | None,
    id: str,
    as_json: bool,
    decide: Callable[["OpenQuestion"], tuple[Any, str]],
) -> None:
    """Replies to a question. `decide` returns the reply, and a sentence that confirms it."""
    from ...policy.questions import OpenQuestion, too_late, waits_for_person
    from ...redaction import Redactor

    with found(session, relay) as place, changing(place) as client:
        unknown = f"There is no question {id}. `sandbank questions {place.id}` lists the open ones."
        if not re.fullmatch("[1-9][0-9]*", id):
            raise SupervisorError(unknown)
        reply, sentence = None, ""  # If the question is not open, the relay's refusal says why.
        if row := next((row for row in _rows(client) if row["id"] == id), None):
            if waits_for_person(row):
                reply, sentence = decide(OpenQuestion.from_row(row, Redactor.of_this_process()))
            elif not row["abandoned"]:
                raise SupervisorError(unknown)
        try:
            key = secrets.token_hex()
            client.call("message.reply", id=id, payload=reply, strict=True, idempotencyKey=key)
        except NotFound:
            raise SupervisorError(unknown) from None
        except Conflict as refusal:
            raise SupervisorError(too_late(id, refusal)) from None
        print_outcome(as_json, {"id": id, "reply": reply}, sentence)


def _rows(client: "Client") -> Iterator[dict[str, Any]]:
    return read_all(client, "message.questions", "questions")


def _require(question: "OpenQuestion", *kinds: str) -> None:
    if question.kind in kinds:
        return
    if question.kind in ("approval", "plan"):
        problem = "asks for approval. Use `sandbank approve` or `sandbank deny`."
    else:
        problem = "does not ask for approval. Use `sandbank answer`."
    raise SupervisorError(f"Question {question.id} {problem}")


def _subject(question: "OpenQuestion") -> str:
    names = {"approval": "call", "plan": "plan"}
    of_tool = f" of {question.approval.tool}" if question.kind == "approval" else ""
    return f"{question.agent}'s {names.get(question.kind, 'question')}{of_tool}"


def _answers(asked: "OpenQuestion", value: Any) -> dict[str, Any]:
    """Returns an answer for each of AskUser's questions, from one value or an object by id."""
    by_id = {question.id: question for question in asked.questions}
    if len(by_id) == 1 and not isinstance(value, dict):
        value = dict.fromkeys(by_id, value)
    if not isinstance(value, dict) or value.keys() != by_id.keys():
        raise SupervisorError(f"Give an answer for each question's id, as in {_example(asked)}")

    def one(id: str, given: Any) -> Any:
        if isinstance(given, list):
            return [str(item) for item in given]
        return by_id[id].answer_from(given if isinstance(given, str) else json_text(given))

    return {id: one(id, given) for id, given in value.items()}


def _example(asked: "OpenQuestion") -> str:
    return shlex.quote(json_text({question.id: "ANSWER" for question in asked.questions}))


def _lines(question: "OpenQuestion", session: str) -> Iterator[str]:
    """Describes the question in full, because the user decides on the basis of what is shown."""
    from ...policy.terminal import approval_lines, message_lines, question_lines

    asked = local_time(datetime.fromisoformat(question.timestamp))
    heading = f"Question {question.id}, asked {asked}"
    if question.kind != "message" and (expiry := question.payload.get("expiresAt")):
        heading += f", waits until {local_time(datetime.fromisoformat(expiry))}"
    yield heading
    which, whole = f"{session} {question.id}", sys.maxsize
    if question.kind == "message":
        yield from message_lines(question.agent, question.type, question.payload, whole)
        advice = f"sandbank answer {which} ANSWER"
    elif question.kind == "ask":
        for each in question.questions:
            yield from question_lines(question.agent, each, whole)
        value = _example(question) if question.questions[1:] else "ANSWER"
        advice = f"sandbank answer {which} {value}"
    else:
        yield from approval_lines(question.approval, whole)
        advice = f"sandbank approve {which}, or sandbank deny {which} [REASON]"
    yield escaped(f"Reply with: {advice}")
