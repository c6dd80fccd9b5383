"""One session as docs/reference/protocol.md describes it, in plain lists and dicts.

Each wire method is a method here. Time stands still, and a relay's restart changes nothing.
"""

from dataclasses import dataclass, field

from support.wire import OK

from .answers import Chosen, refused

BOSS = "orchestrator"
ROOM = {"normal": 4, "steer": 2}
ATTEMPTS = 10


@dataclass(eq=False)
class Message:
    sender: str
    to: str | None
    payload: int
    priority: str
    id: Chosen = field(default_factory=Chosen)
    attempt: int = 1
    leased: bool = False
    lease_key: str | None = None

    def shown(self):
        same = ("id", "to", "payload", "priority", "attempt")
        return {"from": self.sender} | {name: getattr(self, name) for name in same}


class Model:
    def __init__(self):
        self.inboxes = {BOSS: []}
        self.completions = {}
        self.letters = []
        self.context = {}
        self.versions = []
        self.remembered = {}

    def call(self, caller, method, /, **params):
        run = getattr(self, method.replace(".", "_"))
        if method == "message.recv":  # its key names a lease
            return run(caller, **params)
        key = params.pop("idempotencyKey", None)
        if (caller, method, key) in self.remembered:
            return self.remembered[caller, method, key]
        self.changed = False
        answer = run(caller, **params)
        if key and self.changed:
            if method == "message.send":
                answer = answer | {"id": self.changed.id}
            self.remembered[caller, method, key] = answer
        return answer

    # Mail

    def message_send(self, caller, to, type, payload, priority="normal", strict=False):
        if strict and to not in self.inboxes:
            return refused("unknown_recipient")
        if strict and to in self.completions:
            return refused("recipient_gone")
        name = to if to in self.inboxes else BOSS
        stored = self.store(name, Message(caller, to, payload, priority))
        return OK if stored else refused("inbox_full")

    def message_broadcast(self, caller, type, payload, priority):
        others = [name for name in self.inboxes if name != caller]
        skipped = [n for n in others if not self.store(n, Message(caller, None, payload, priority))]
        self.changed = True  # its event is stored even if every inbox is full
        return OK | {"skipped": sorted(skipped)} if skipped else OK

    def message_recv(self, caller, limit, lease=None, ack=(), idempotencyKey=None):
        self.message_ack(caller, ack)
        inbox = sorted(self.inboxes[caller], key=lambda message: message.priority != "steer")
        key = lease and idempotencyKey
        taken = [message for message in inbox if key and message.lease_key == key]
        taken = taken or [message for message in inbox if not message.leased][:limit]
        for message in taken:
            message.leased, message.lease_key = True, key
        if not lease:
            self.message_ack(caller, [message.id for message in taken])
        return {"messages": [message.shown() for message in taken]}

    def message_ack(self, caller, ids):
        self.inboxes[caller] = [m for m in self.inboxes[caller] if m.id not in ids]
        return OK

    def message_nack(self, caller, ids):
        for message in [m for m in self.inboxes[caller] if m.leased and m.id in ids]:
            if message.attempt == ATTEMPTS:
                self.bury(caller, message, "attempts")
            message.leased, message.lease_key, message.attempt = False, None, message.attempt + 1
        return OK

    def store(self, name, message):
        inbox = self.inboxes[name]
        if sum(other.priority == message.priority for other in inbox) == ROOM[message.priority]:
            return False
        inbox.append(message)
        self.changed = message
        return True

    def bury(self, name, message, reason):
        self.inboxes[name].remove(message)
        self.letters.append((message.payload, name, reason))

    # Context

    def context_get(self, caller, key):
        return self.context.get(key, {"value": None, "version": 0})

    def context_set(self, caller, key, value, ifVersion):
        if conflict := self.conflict(key, ifVersion):
            return conflict
        self.versions.append(version := Chosen())
        self.context[key], self.changed = {"value": value, "version": version}, True
        return OK | {"version": version}

    def context_delete(self, caller, key, ifVersion):
        if conflict := self.conflict(key, ifVersion):
            return conflict
        self.changed = self.context.pop(key, False)
        return OK

    def conflict(self, key, version):
        current = self.context_get(BOSS, key)
        return version not in (None, current["version"]) and refused("conflict", **current)

    # Agents

    def session_register(self, caller, name, sandboxId, token):
        self.inboxes[name] = []
        self.completions.pop(name, None)
        return OK

    def session_unregister(self, caller, name):
        self.sandbox_complete(caller, name, "cancelled")
        for message in list(self.inboxes[name]):
            self.bury(name, message, "recipient_gone")
        del self.inboxes[name]
        self.remembered = {call: a for call, a in self.remembered.items() if call[0] != name}
        return OK

    def sandbox_complete(self, caller, name, status):
        self.completions.setdefault(name, {"name": name, "status": status})
        return OK

    def sandbox_restart(self, caller, name, token):
        if name in self.completions:
            return refused("completed")
        return self.message_nack(name, [message.id for message in self.inboxes[name]])

    def sandbox_wait(self, caller, name):
        return {"completion": self.completions.get(name)}

    def session_agents(self, caller):
        rows = [
            {
                "name": name,
                "status": self.completions.get(name, {}).get("status"),
                "pending": len(inbox),
            }
            for name, inbox in self.inboxes.items()
            if name != BOSS
        ]
        return {"agents": rows}
