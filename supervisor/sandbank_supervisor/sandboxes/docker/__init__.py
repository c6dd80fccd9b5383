"""The `docker` provider: containers of a Docker or Podman engine on this machine."""
