"""`sandbank serve`."""


def serve() -> None:
    """Run a relay."""
    raise NotImplementedError
