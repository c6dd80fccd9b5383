"""What every state machine here shares: real nodes, a model beside them, and agents that end."""

import itertools
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from operator import itemgetter
from typing import NamedTuple
from urllib.parse import urlsplit

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from sandbank_relay import EmbeddedRelay, Settings
from support.wire import ADMIN, OK, Caller, Refused, Team

from .answers import Chosen, agree
from .model import BOSS, ROOM

AGENTS = ["a", "b", "c"]
agents = st.sampled_from(AGENTS)
keys = st.sampled_from([None, None, "first", "second"])
HOUR = 3_600_000
WAIT = 10_000  # a wait that nothing wakes ends with the old answer, which the model rejects


class Wait(NamedTuple):
    caller: str
    method: str
    params: dict
    is_news: Callable

    def ends_in(self, model):
        answer = deepcopy(model).call(self.caller, self.method, **self.params)
        return "reason" in answer or self.is_news(answer)


class Node:
    """A relay that can be restarted."""

    def __init__(self, store, home):
        room = {"max_inbox_messages": ROOM["normal"], "max_inbox_steer": ROOM["steer"]}
        self.settings = Settings(port=0, store=store, home=home, admin_token=ADMIN, **room)

    def __enter__(self):
        self.relay = EmbeddedRelay(self.settings)
        self.relay.start()
        self.port, self.ws_url = urlsplit(self.relay.url).port, self.relay.ws_url
        return self

    def __exit__(self, *_):
        self.relay.stop()

    def restart(self):
        self.__exit__()
        self.__enter__()


class Machine(RuleBasedStateMachine):
    """Makes each call on the relay and on the model. Calls go to the nodes in turn."""

    def __init__(self, nodes, model):
        super().__init__()
        self.nodes, self.model, self.restarted = itertools.cycle(nodes), model, False
        self.calls = 0  # of those that were compared: polling must not change what is drawn
        team = Team(nodes[0])
        self.session, self.tokens = team.id, {BOSS: team.boss.token}
        for name in AGENTS:
            self.register(name)

    def caller(self, name):
        return Caller(next(self.nodes), self.session, self.tokens[name])

    def relay(self, name, method, /, **params):
        return answer_of(self.caller(name), method, **on_the_wire(params))

    def both(self, name, method, /, **params):
        actual = self.relay(name, method, **params)
        return self.compare(actual, name, method, params)

    def compare(self, actual, name, method, params):
        self.calls += 1
        expected = self.model.call(name, method, **params)
        assert agree(expected, actual), f"{name}: {method} {params}\n{expected=}\n{actual=}"
        return expected

    def waits(self, agent, other):
        """Calls in which `other`, or anyone else, could be waiting for `agent`."""
        yield Wait(other, "sandbox.wait", {"name": agent}, itemgetter("completion"))

    def with_waiters(self, agent, name, method, /, **params):
        """Makes a call that concerns `agent` while others wait for it, one with each method."""
        after = deepcopy(self.model)
        after.call(name, method, **params)
        others = [other for other in AGENTS if other != agent]
        freed = {
            wait.method: wait
            for wait in self.waits(agent, others[self.calls % len(others)])
            if not wait.ends_in(self.model) and wait.ends_in(after)
        }
        with ExitStack() as stack:
            begun = []
            for wait in freed.values():
                socket = stack.enter_context(self.caller(wait.caller).socket(push=False))
                id = socket.begin(wait.method, wait=WAIT, **on_the_wire(wait.params))
                socket("session.ping")  # answered once the call before it waits
                begun.append((wait, socket, id))
            answer = self.both(name, method, **params)
            for wait, socket, id in begun:
                self.compare(answer_of(socket.finish, id), wait.caller, wait.method, wait.params)
        return answer

    def register(self, name):
        self.tokens[name] = token = secrets.token_hex(16)
        self.both(BOSS, "session.register", name=name, sandboxId="box", token=token)

    @rule(name=agents, status=st.sampled_from(["success", "failure"]), by_boss=st.booleans())
    def complete(self, name, status, by_boss):
        caller = BOSS if by_boss else name
        self.with_waiters(name, caller, "sandbox.complete", name=name, status=status)
        self.both(BOSS, "sandbox.wait", name=name)

    @rule(name=agents)
    def restart_agent(self, name):
        token = secrets.token_hex(16)
        if self.with_waiters(name, BOSS, "sandbox.restart", name=name, token=token) == OK:
            assert self.relay(name, "session.ping")["reason"] == "unauthorized"
            self.tokens[name] = token

    @rule(name=agents)
    def replace_agent(self, name):
        self.with_waiters(name, BOSS, "session.unregister", name=name)
        self.register(name)

    @precondition(lambda self: self.calls > 100 and not self.restarted)  # it takes 0.3 s
    @rule()
    def restart_relay(self):
        self.restarted = True
        next(self.nodes).restart()

    @invariant()
    def the_roster_agrees(self):
        self.both(BOSS, "session.agents")


def on_the_wire(value):
    match value:
        case Chosen():
            return value.value
        case dict():
            return {key: on_the_wire(item) for key, item in value.items()}
        case list():
            return [on_the_wire(item) for item in value]
    return value


def answer_of(call, *arguments, **params):
    try:
        answer = call(*arguments, **params)
    except Refused as refusal:
        return {"message": refusal.message, **refusal.data}
    if "skipped" in answer:  # in no stated order
        answer["skipped"].sort()
    return answer
