"""What can keep a relay from starting."""


class StartupError(Exception):
    """The relay cannot start. The message names the cause and the way out."""
