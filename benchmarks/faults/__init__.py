"""The fault test: `load` records a history while `cluster` is broken, and `checker` judges it."""
