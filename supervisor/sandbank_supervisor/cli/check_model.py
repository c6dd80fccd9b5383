"""`sandbank check-model`."""

import os
from typing import Annotated

import typer

from .terminal import fail

MODEL_FOR_KEY = {
    "ANTHROPIC_API_KEY": "anthropic:claude-haiku-4-5",
    "OPENAI_API_KEY": "openai:gpt-5.4-mini",
    "GEMINI_API_KEY": "google:gemini-3.5-flash",
    "GOOGLE_API_KEY": "google:gemini-3.5-flash",
}


def check_model(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="PROVIDER:MODEL",
            help="The model to check.",
            show_default="a small model of the provider whose key is set",
        ),
    ] = None,
    max_cost: Annotated[
        float, typer.Option(metavar="DOLLARS", min=0.001, help="Stop once this much is spent.")
    ] = 1.0,
) -> None:
    """Test a real model on a few short jobs, and show the results and the cost.

    The requests are real, and are billed to your key. Exits with 1 unless all jobs passed.
    """
    model = model or next((name for key, name in MODEL_FOR_KEY.items() if os.getenv(key)), None)
    if model is None:
        fail(f"Name a model, or set one of {', '.join(MODEL_FOR_KEY)}.", status=2)

    import asyncio

    from ..errors import SupervisorError
    from ..sandboxes import SandboxError
    from .acceptance import run_all

    try:
        passed = asyncio.run(run_all(model, max_cost))
    except (SupervisorError, SandboxError) as error:
        fail(error, status=2)
    if not passed:
        raise typer.Exit(1)
