"""The errors of copying, merging and storing files."""

from ..errors import SupervisorError


class WorkspaceError(SupervisorError):
    """Files could not be copied, merged or stored. They are still where they were."""

    code = "FAILED"


class NotFound(WorkspaceError):
    """The path, revision, function or workspace does not exist."""

    code = "NOT_FOUND"


class AlreadyExists(WorkspaceError):
    """The path or the branch exists already."""

    code = "ALREADY_EXISTS"


class Unsupported(WorkspaceError):
    """The workspace's backend cannot do this."""

    code = "UNSUPPORTED"


class InvalidPath(WorkspaceError):
    """The path is malformed, outside the workspace, or of the wrong kind for the operation."""

    code = "INVALID_PATH"


class WriteConflict(WorkspaceError):
    """Going on would overwrite somebody else's change, so nothing was changed."""

    code = "CONFLICT"


class Locked(WorkspaceError):
    """Somebody else holds the lock."""

    code = "LOCKED"
