import genai_prices
import pytest

from sandbank_supervisor import Usage
from sandbank_supervisor.errors import BudgetExhausted
from sandbank_supervisor.pricing import price
from sandbank_supervisor.specs.budget import Budget, Limits

COUNTS = genai_prices.Usage(input_tokens=1000, cache_read_tokens=400, output_tokens=100)


@pytest.mark.parametrize(
    ("provider", "new", "listed"),
    [
        ("anthropic", "claude-opus-9-20290101", "claude-opus-5-5"),
        ("anthropic", "claude-haiku-9", "claude-haiku-5-5"),
        ("openai", "gpt-9-mini", "gpt-5.4-mini"),
        ("openai", "o9-mini", "o4-mini"),
        ("google", "gemini-9-flash-lite", "gemini-3.5-flash-lite"),
        (None, "claude-sonnet-9", "claude-sonnet-5-5"),
    ],
)
def test_a_new_model_costs_what_the_latest_of_its_family_does(provider, new, listed):
    expected = genai_prices.calc_price(COUNTS, listed, provider_id=provider).total_price
    assert price(provider, new, COUNTS) == Usage(1000, 100, float(expected), cached_tokens=400)


@pytest.mark.parametrize(("provider", "model"), [("openai", "llama3"), ("x", "y"), (None, "")])
def test_a_model_of_no_known_family_has_no_price(provider, model):
    assert price(provider, model, COUNTS) == Usage(1000, 100, None, cached_tokens=400)


def test_a_compatible_service_is_priced_by_its_address():
    expected = genai_prices.calc_price(COUNTS, "deepseek-chat", provider_id="deepseek").total_price
    usage = price("openai", "deepseek-chat", COUNTS, url="https://api.deepseek.com/v1")
    assert usage.cost == float(expected)


def test_by_default_tokens_only_bound_the_models_that_have_no_price():
    budget = Budget(Limits())
    budget.charge(Usage(50_000_000, 0, 5.0))
    budget.charge(Usage(50_000_000, 0, None, cached_tokens=41_000_000))
    budget.check()
    budget.charge(Usage(0, 1_000_000, None))
    with pytest.raises(BudgetExhausted, match="10,000,000 tokens on models without a price"):
        budget.check()


def test_max_tokens_does_not_count_cached_tokens():
    budget = Budget(Limits(max_tokens=100))
    budget.charge(Usage(1000, 9, 0.01, cached_tokens=910))
    budget.check()
    budget.charge(Usage(0, 1, 0.01))
    with pytest.raises(BudgetExhausted, match="max_tokens allows 100"):
        budget.check()
