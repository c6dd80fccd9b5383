"""The tools that keep a plan and talk to a person: TodoWrite, AskUser and plan mode."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from pydantic import Field, field_validator

from ...policy import Question
from ...waiting import settled
from .tool import Call, Parameters, Result, Tool, ToolError

Status = Literal["pending", "in_progress", "completed"]
OnUpdate = Callable[[list[dict[str, str]]], object]
OnAsk = Callable[[list[Question]], Mapping[str, Any] | Awaitable[Mapping[str, Any]]]
OnPlanSubmit = Callable[[str], bool | Awaitable[bool | None] | None]
MAX_TODOS = 200


class Todo(Parameters):
    content: str = Field(description="What is to be done, such as 'Run the tests'.")
    status: Status
    activeForm: str = Field(description="The item while in progress, such as 'Running the tests'.")


class TodoInput(Parameters):
    todos: list[Todo] = Field(max_length=MAX_TODOS)


class AskInput(Parameters):
    questions: list[Question] = Field(min_length=1, max_length=4)

    @field_validator("questions")
    @classmethod
    def _distinct(cls, questions: list[Question]) -> list[Question]:
        if len({question.id for question in questions}) < len(questions):
            raise ValueError("each question needs an id of its own")
        return questions


class EnterInput(Parameters):
    reason: str


class ExitInput(Parameters):
    plan: str


@dataclass
class Planning:
    """The four tools, with their callbacks and the state of plan mode."""

    on_update: OnUpdate | None
    on_ask: OnAsk | None
    on_plan_submit: OnPlanSubmit | None
    plan_mode: bool = False

    async def write_todos(self, args: TodoInput, call: Call) -> Result:
        if self.on_update:
            await settled(self.on_update([todo.model_dump() for todo in args.todos]))
        statuses = [todo.status for todo in args.todos]
        return {status: statuses.count(status) for status in get_args(Status)}

    async def ask(self, args: AskInput, call: Call) -> Result:
        if not self.on_ask:
            raise ToolError(
                "Nobody is there to ask. Decide for yourself, and say what you assumed."
            )
        return {"answers": dict(await settled(self.on_ask(args.questions)))}

    async def enter(self, args: EnterInput, call: Call) -> Result:
        if self.plan_mode:
            raise ToolError("Plan mode is already on. End it with ExitPlanMode.")
        self.plan_mode = True
        return {"plan_mode": True}

    async def exit(self, args: ExitInput, call: Call) -> Result:
        if not self.plan_mode:
            raise ToolError("Plan mode is not on, so you can go ahead.")
        if self.on_plan_submit and await settled(self.on_plan_submit(args.plan)) is False:
            raise ToolError("The plan was refused, and plan mode stays on. Revise the plan.")
        self.plan_mode = False
        return {"plan_mode": False}

    def tools(self) -> list[Tool[Any]]:
        return [
            Tool(
                "TodoWrite",
                "Replace your whole to-do list, which the user can see.",
                TodoInput,
                self.write_todos,
                hint="Keep a list for work of several steps, and update it as you go.",
            ),
            Tool(
                "AskUser",
                "Ask the user up to four questions. They pick an option, or answer in their own "
                "words. If nobody is there, the call fails and you must decide for yourself.",
                AskInput,
                self.ask,
                hint="Ask only what you cannot find out or decide yourself.",
                times_itself=True,
            ),
            Tool(
                "EnterPlanMode",
                "Start planning. Until you call ExitPlanMode you can read and search, but you "
                "cannot run commands, change files or start sub-agents.",
                EnterInput,
                self.enter,
                hint="Plan first when a change is large or unclear.",
            ),
            Tool(
                "ExitPlanMode",
                "Submit your plan for approval. Plan mode ends unless the plan is refused.",
                ExitInput,
                self.exit,
                hint="Submit the finished plan, then carry it out.",
                times_itself=True,
            ),
        ]
