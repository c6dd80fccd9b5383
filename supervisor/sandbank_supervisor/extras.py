"""The optional parts of Sandbank."""


def install_command(extra: str) -> str:
    return f"run pip install '.[{extra}]' in a clone of Sandbank"
