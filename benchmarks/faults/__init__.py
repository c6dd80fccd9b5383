"""The fault test: `load` records a history while `deployment` fails, and `checker` judges it."""
