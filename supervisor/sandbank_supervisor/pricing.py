"""What a model's response costs. The prices are those of the package `genai-prices`."""

import re
from contextlib import suppress

import genai_prices
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import AbstractUsage

from .errors import SupervisorError
from .specs.budget import Budget, Usage

# Matches the 4.1 of "gpt-4.1" and the 4-6 of "claude-sonnet-4-6", but no date and no "20b".
_VERSION = re.compile(r"(?<!\d)(\d{1,2})(?:[.-](\d{1,2}))?(?![\dbk])")
_NOT_FOR_TEXT = re.compile("audio|embedding|image|live|realtime|transcribe|tts")


def price(
    provider: str | None,
    model: str,
    counts: AbstractUsage,
    *,
    url: str | None = None,
    requested_model: str | None = None,
) -> Usage:
    """The tokens in `counts`, with their cost if it can be known.

    A model that is newer than the price list costs what the latest model of its family does.
    `url` tells apart the services that use another provider's API. If a service answers with a
    name that has no price, the price of `requested_model` applies.
    """
    counts = genai_prices.Usage.from_raw(counts)
    cost = _cost(provider, model, counts, url)
    if cost is None and requested_model and requested_model != model:
        cost = _cost(provider, requested_model, counts, url)
    return Usage(
        int(counts.input_tokens),
        int(counts.output_tokens),
        cost,
        cached_tokens=int(counts.cache_read_tokens),
    )


def require_price(budget: Budget, provider: str, model: str, url: str | None = None) -> None:
    """Raise SupervisorError if a request to this model would escape a `max_cost` of the user's."""
    if budget.needs_prices and _cost(provider, model, genai_prices.Usage(), url) is None:
        raise SupervisorError(
            f"no price is known for the model {model!r}, so max_cost cannot limit it. "
            "Set max_tokens as well, to limit this model by its tokens, or remove max_cost"
        )


def _cost(
    provider: str | None, model: str, counts: genai_prices.Usage, url: str | None
) -> float | None:
    if url:
        with suppress(LookupError, ValueError):
            return float(genai_prices.calc_price(counts, model, provider_api_url=url).total_price)
    cost = _listed_cost(provider, model, counts)
    if cost is None and (relative := _latest_of_family(provider, model)):
        return _listed_cost(provider, relative, counts)
    return cost


def _listed_cost(provider: str | None, model: str, counts: genai_prices.Usage) -> float | None:
    with suppress(LookupError, ValueError):
        return float(genai_prices.calc_price(counts, model, provider_id=provider).total_price)
    return None


def _latest_of_family(provider: str | None, model: str) -> str | None:
    """The listed model whose price stands in for that of an unlisted `model`.

    The candidates begin with the same word. Shared words count first, and then the version. So
    "gpt-9-mini" is priced as the latest "gpt-N-mini", and not as a newer, larger model.
    """
    try:
        listed = get_snapshot().find_provider(model, provider, None).models
    except LookupError:
        return None
    words = _words(model)

    def similarity(name: str) -> tuple[int, tuple[int, ...], int, str]:
        found = _VERSION.search(name)
        version = tuple(int(number or 0) for number in found.groups()) if found else ()
        return len({*words} & {*_words(name)}), version, -len(_words(name)), name

    family = [each.id for each in listed if _words(each.id)[:1] == words[:1]]
    for_text = (name for name in family if not _NOT_FOR_TEXT.search(name))
    return max(for_text, key=similarity, default=None)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.lower())
