#!/bin/sh
# Creates a virtual environment with pip in the folder $1. PYTHON chooses the interpreter.
set -eu
venv=$1

fail() {
    echo "$1" >&2
    exit 1
}

# On macOS and older Linux systems, python3 itself is often too old.
find_python() {
    for name in "$@"; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    fail "Found no Python 3.11 or later (tried: $*). Name one with: make PYTHON=/path/to/python3"
}

# Downloading and unpacking a package needs no root. Only refreshing the package lists does.
install_debians_pip() {
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    if [ "$(id -u)" = 0 ]; then apt-get update -qq || true; fi
    (cd "$scratch" && apt-get download -qq python3-pip-whl && dpkg -x ./*.deb .) || return
    wheel=$(echo "$scratch"/usr/share/python-wheels/pip-*.whl)
    "$venv/bin/python" "$wheel/pip" install --quiet --no-index "$wheel"
}

if [ -n "${PYTHON:-}" ]; then
    python=$(find_python "$PYTHON")
else
    python=$(find_python python3 python3.14 python3.13 python3.12 python3.11 python)
fi

echo "Creating $venv with $("$python" --version)"
"$python" -m venv --without-pip "$venv"

# Debian and Ubuntu leave ensurepip out of Python, so pip may have to come from elsewhere.
"$venv/bin/python" -m ensurepip --default-pip >/dev/null 2>&1 ||
    "$python" -m pip --python "$venv/bin/python" install --quiet pip 2>/dev/null ||
    install_debians_pip ||
    fail "This Python comes without pip. On Debian or Ubuntu: sudo apt-get install python3-venv"
