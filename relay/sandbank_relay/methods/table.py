"""The table to which the other modules of this package add their methods."""

from ..rpc.table import Table

METHODS = Table()
method = METHODS.method
