# Two relay nodes on one Redis, behind one port. See docs/reference/deploy.md.

x-relay: &relay
  build: .
  environment:
    SANDBANK_ADMIN_TOKEN: ${SANDBANK_ADMIN_TOKEN:?set it to a secret of 16 characters or more}
    SANDBANK_VIEWER_TOKEN: ${SANDBANK_VIEWER_TOKEN:-}
    SANDBANK_SESSION_TTL: ${SANDBANK_SESSION_TTL:-}
    SANDBANK_STORE: redis://redis:6379/0
  networks: [front, store]
  depends_on:
    redis:
      condition: service_healthy
  read_only: true
  cap_drop: [ALL]
  restart: unless-stopped

services:
  redis:
    image: redis:7.4-alpine
    command: redis-server --appendonly yes --appendfsync always --maxmemory-policy noeviction
    volumes: ["redis:/data"]
    networks: [store]
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 2s
      start_period: 5m
    restart: unless-stopped

  relay1: *relay
  relay2: *relay

  proxy:
    image: haproxy:3.0-alpine
    environment:
      LISTEN: ":4000"
      RELAY1: relay1:4000
      RELAY2: relay2:4000
      DNS: 127.0.0.11:53
    volumes: ["./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    ports: ["${SANDBANK_PUBLISH:-127.0.0.1:4000}:4000"]
    networks: [front]
    depends_on: [relay1, relay2]
    stop_signal: SIGTERM # the image's own signal waits for every WebSocket to close
    restart: unless-stopped

networks:
  front: {}
  store:
    internal: true

volumes:
  redis: {}
