"""The team file: which agents a run has, and what they start with."""
