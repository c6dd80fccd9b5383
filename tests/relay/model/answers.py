"""How the model states an answer, parts of which the relay is free to choose."""


class Chosen:
    """An id, version or fence: whatever the relay says first, and the same from then on."""

    value = None

    def __deepcopy__(self, memo):
        return self

    def __repr__(self):
        return f"<{self.value}>"


class OneOf(frozenset):
    """Any of these is right."""


def refused(reason, **data):
    return {"reason": reason, **data}


def agree(expected, actual):
    """Whether the relay's answer is the model's. It may have further fields."""
    match expected:
        case Chosen():
            if expected.value is None:
                expected.value = actual
            return actual is not None and expected.value == actual
        case OneOf():
            return actual in expected
        case dict():
            return isinstance(actual, dict) and all(
                key in actual and agree(value, actual[key]) for key, value in expected.items()
            )
        case list():
            same_shape = isinstance(actual, list) and len(expected) == len(actual)
            return same_shape and all(map(agree, expected, actual))
    return expected == actual


def rising(chosen):
    values = [item.value for item in chosen]
    return values == sorted(set(values))
