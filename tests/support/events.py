"""Reading the activities that a listener has collected."""


def of_type(events, type):
    return [event.data for event in events if event.type == type]
