"""What one relay process holds: connections, waits, and the queue of steps for the next commit."""
