"""Judges a history. It knows nothing of the relay, the client or the faults.

A history lists events in the order in which they were seen. Each message has a `number` of its
own, and a sender's numbers rise.

    confirmed   sender, reader, number, id            a send returned
    delivered   sender, reader, number, id, attempt   a reader got a message
    stored      sender, reader, number, id            the store's log, read at the end
    counted     value                                 a compare-and-set raised the counter to this
    total       value                                 the counter at the end
"""

from collections import Counter, defaultdict
from operator import itemgetter

_message = itemgetter("sender", "reader", "number", "id")


def violations(history):
    """For each broken promise, the message numbers or counter values that show it."""
    events = defaultdict(list)
    for event in history:
        events[event["event"]].append(event)
    confirmed, delivered, stored = events["confirmed"], events["delivered"], events["stored"]
    # A message that comes back after a lease may follow its successors. A first attempt may not.
    first_attempts = [event for event in delivered if event["attempt"] == 1]
    [total] = events["total"]
    found = {
        "confirmed but not stored": _missing(confirmed, stored),
        "confirmed but not delivered": _missing(confirmed, delivered),
        "delivered but not confirmed": _missing(delivered, confirmed),
        "id used twice": _repeated(event["id"] for event in confirmed),
        "stored twice": _repeated(event["number"] for event in stored),
        "delivered twice as a first attempt": _repeated(e["number"] for e in first_attempts),
        "stored out of order": _overtaken(stored),
        "delivered out of order": _overtaken(first_attempts),
        **_miscounts([event["value"] for event in events["counted"]], total["value"]),
    }
    return {promise: evidence for promise, evidence in found.items() if evidence}


def _missing(wanted, among):
    present = set(map(_message, among))
    return [event["number"] for event in wanted if _message(event) not in present]


def _repeated(values):
    return [value for value, times in Counter(values).items() if times > 1]


def _overtaken(events):
    highest, late = {}, []
    for sender, reader, number, _ in map(_message, events):
        if number < highest.get((sender, reader), number):
            late.append(number)
        else:
            highest[sender, reader] = number
    return late


def _miscounts(values, total):
    """If each confirmed increment counted once, they returned 1 to `total`, once each."""
    return {
        "increment lost": _repeated(values) + [value for value in values if value > total],
        "increment counted twice": sorted(set(range(1, total + 1)).difference(values)),
    }
