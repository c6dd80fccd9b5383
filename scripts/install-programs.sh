#!/bin/sh
# Installs each missing PROGRAM or PROGRAM:DEBIAN_PACKAGE where it can (with apt, as root), and
# otherwise says how. It never fails: whatever needs a program reports its absence.
set -u

missing=
for wanted in "$@"; do
    command -v "${wanted%:*}" >/dev/null || missing="$missing ${wanted#*:}"
done
[ -n "$missing" ] || exit 0

if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    echo "Installing$missing"
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing >/dev/null &&
        exit 0
fi
echo "Going on without$missing. On Debian or Ubuntu: sudo apt-get install$missing" >&2
