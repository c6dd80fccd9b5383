"""`sandbank-agent mcp`. Only this package needs the extra `mcp`, and Python 3.11."""
