"""The supervisor's way to a relay, its own or a remote one."""
