"""What the workspace raises."""

from ..errors import SupervisorError


class WorkspaceError(SupervisorError):
    """Files could not be copied or merged. They are still where they were."""
