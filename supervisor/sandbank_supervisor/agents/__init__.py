"""Agents that are a model with tools. These need the extra `agents`."""
