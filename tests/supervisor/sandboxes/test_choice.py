"""Choosing a provider from a list."""

import sys

import pytest

from sandbank_supervisor.sandboxes import NoUsableProvider, UnknownProvider, choose
from support.programs import require

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")


async def test_the_first_that_works_is_taken(home):
    require("bwrap")
    for names in (["bubblewrap", "local"], ["local", "bubblewrap"]):
        choice = await choose(names, home=home)
        assert (choice.provider.name, choice.passed_over) == (names[0], {})
        assert await choice.provider.list() == []


@on_linux
async def test_it_says_why_one_was_passed_over(home, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    choice = await choose(["bubblewrap", "local"], home=home)
    assert choice.provider.name == "local"
    assert "apt-get install bubblewrap" in choice.passed_over["bubblewrap"]


@on_linux
async def test_it_never_falls_back_to_one_not_listed(home, tmp_path, monkeypatch):
    refusing = tmp_path / "bwrap"
    refusing.write_text("#!/bin/sh\necho 'bwrap: No permissions to create namespace' >&2; exit 1")
    refusing.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(NoUsableProvider, match=r"No permissions.*It needs user namespaces"):
        await choose(["bubblewrap"], home=home)
    with pytest.raises(NoUsableProvider, match="at least one"):
        await choose([], home=home)


@pytest.mark.parametrize("typed", ["bublewrap", "BubbleWrap", "bwrap"])
async def test_a_wrong_name_anywhere_in_the_list_gets_the_nearest(home, typed):
    with pytest.raises(UnknownProvider, match="Did you mean 'bubblewrap'"):
        await choose(["local", typed], home=home)
