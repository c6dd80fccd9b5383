#!/bin/sh
# Installs Valkey and the oldest supported Redis from conda-forge, for the failover tests, into the
# folder $1. It never fails: a test that needs one of them reports its absence.
set -u

install() {
    [ -x "$1/bin/redis-server" ] && return
    echo "Installing $2 from conda-forge"
    micromamba create -qy -p "$1" -c conda-forge "$2" >/dev/null
}

if command -v micromamba >/dev/null; then
    install "$1/valkey" valkey-server=9 && install "$1/redis-6.2" redis-server=6.2 && exit 0
fi
echo "Going on without Valkey and Redis 6.2, which micromamba installs from conda-forge." >&2
