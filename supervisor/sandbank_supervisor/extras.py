"""How error messages tell the user to install an optional part of Sandbank."""


def install_command(extra: str) -> str:
    return f"run pip install '.[{extra}]' in a clone of Sandbank"
