"""What a model's response costs. The prices are those of the package `genai-prices`."""

from contextlib import suppress

import genai_prices
from genai_prices.data_snapshot import get_snapshot

from .specs.budget import Usage


def price(provider: str, model: str, counts: genai_prices.Usage) -> Usage:
    """A model that is newer than the price list costs what the latest of its family does."""
    cost = None
    for name in (model, _latest_of_family(provider, model)):
        with suppress(LookupError, ValueError):
            cost = float(genai_prices.calc_price(counts, name, provider_id=provider).total_price)
            break
    return Usage(int(counts.input_tokens), int(counts.output_tokens), cost)


def _latest_of_family(provider: str, model: str) -> str:
    family = "-".join(model.split("-")[:2]) + "-"
    listed = get_snapshot().find_provider(None, provider, None).models
    return max((each.id for each in listed if each.id.startswith(family)), default="")
