"""How a call reaches the relay: ordering and retries, the I/O thread, HTTP and WebSocket."""
