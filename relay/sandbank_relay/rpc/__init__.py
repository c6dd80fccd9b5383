"""JSON-RPC 2.0: frames, errors and the table of methods. Nothing here does I/O."""
