"""`resources` for services that sell whole CPUs and megabytes."""

import math
from collections.abc import Mapping
from typing import ClassVar

from ..errors import UnsupportedOption
from ..provider import Options
from .base import RemoteProvider


def size_of(options: Options) -> dict[str, int]:
    return {name: int(value) for name, value in (options.resources or {}).items()}


class SizedProvider(RemoteProvider):
    largest: ClassVar[Mapping[str, float]] = {"cpu": math.inf, "memory_mb": math.inf}

    def validate(self, options: Options) -> None:
        super().validate(options)
        for name, value in (options.resources or {}).items():
            if name not in self.largest:
                problem = f"cannot limit `{name}`, only {' and '.join(self.largest)}"
            elif value < 1 or not float(value).is_integer():
                problem = f"`{name}` must be a whole number above 0, not {value}"
            elif value > self.largest[name]:
                problem = f"`{name}` can be {self.largest[name]} at most, not {value}"
            else:
                continue
            raise UnsupportedOption(problem, self.name)
