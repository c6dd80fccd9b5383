"""The sends of a batch are stored together, with the same results as if they came one by one."""

import json

import pytest

from support.wire import Team, request


def mail(*keys, **params):
    return [{"to": "bob", "type": "t", "idempotencyKey": key, **params} for key in keys]


def outcome(team, frames):
    """All that the callers can see, with message ids replaced by the order of their first use."""
    ids = {}

    def plain(item):
        kept = {key: value for key, value in item.items() if key != "timestamp"}
        return kept | {"id": ids.setdefault(item["id"], len(ids))} if "id" in item else kept

    responses = [item for frame in frames for item in json.loads(team.ann.post(frame)[1])]
    answers = {item["id"]: item.get("error") or plain(item["result"]) for item in responses}
    inboxes = [[plain(message) for message in agent.recv()] for agent in (team.bob, team.boss)]
    events = sorted(event["kind"] for event in team.boss("events.read", limit=1000)["events"])
    return answers, inboxes, events


@pytest.mark.parametrize(
    ("batches", "preparation"),
    [
        ([mail("1", "2", "3"), mail("4", "5"), mail("2", "5", "6")], None),
        ([mail("b", "a", "b", "c", "c")], None),
        ([[{"to": "bob", "type": "t"}] * 2 + mail("1")], None),
        ([mail("1") + mail("2", priority="steer") + mail("3", ttl=60_000)], None),
        ([mail("1") + mail("2", to="nobody") + mail("3", to="nobody", strict=True)], None),
        ([mail("1") + mail("2", type="a\nb") + mail(None) + mail("3", ask=True)], None),
        ([mail("1", "2", "3")], ("sandbox.limit", {"name": "ann", "messages": 2})),
        ([mail("1", "2", strict=True)], ("sandbox.complete", {"name": "bob"})),
        ([mail(*map(str, range(70)))], None),
    ],
)
def test_a_batch_does_what_its_sends_would_do_alone(relay, batches, preparation):
    together, apart = Team(relay, "ann", "bob"), Team(relay, "ann", "bob")
    if preparation:
        for team in (together, apart):
            team.boss(preparation[0], **preparation[1])
    numbers = iter(range(1000))
    frames = [
        [request("message.send", (n := next(numbers)), payload=n, **params) for params in batch]
        for batch in batches
    ]
    singles = [[call] for frame in frames for call in frame]
    assert outcome(together, frames) == outcome(apart, singles)


def test_an_inbox_that_fills_up_within_a_batch_refuses_only_the_rest(team):
    team.ann.batch([request("message.send", to="bob", type="t")] * 2)
    for first in range(0, 10_000, 1_000):
        keys = map(str, range(first, first + 1_000))
        _, body = team.ann.post([request("message.send", **params) for params in mail(*keys)])
    responses = json.loads(body)
    assert ["error" in response for response in responses] == [False] * 998 + [True] * 2
    assert responses[-1]["error"]["data"]["reason"] == "inbox_full"


@pytest.mark.parametrize("field", ["to", "type", "idempotencyKey"])
def test_a_name_in_a_send_may_hold_any_character_but_a_control(team, field):
    names = ["no\xa0break", "tab\t", "end\n", "del\x7f", "c1\x9f"]
    sends = [{"to": "bob", "type": "t", field: name} for name in names]
    _, body = team.ann.post([request("message.send", n, **p) for n, p in enumerate(sends)])
    accepted, *refused = sorted(json.loads(body), key=lambda response: response["id"])
    assert accepted["result"]["ok"]
    assert len(refused) == 4
    for response in refused:
        assert f"`{field}`" in response["error"]["message"]
        assert "without control" in response["error"]["message"]


def test_keys_that_were_stored_together_each_give_back_their_own_message(team):
    keys = ['1 "quoted"', "2 back\\slash", "3 ünïcödé 😀😀"]
    sends = [request("message.send", n, **params) for n, params in enumerate(mail(*keys))]
    first = team.ann.post(sends)[1]
    assert [json.loads(team.ann.post(send)[1]) for send in sends] == json.loads(first)
    assert len(team.bob.recv()) == 3
