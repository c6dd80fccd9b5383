"""Stand-ins for cloud services. Each listens on loopback and really runs its commands."""
