"""The relay's faces: JSON-RPC over HTTP and over WebSocket, and the health check."""
