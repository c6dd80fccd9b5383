#!/bin/sh
# Installs coding agents from npm for the tests: install-agents.sh FOLDER [codex] [gemini] [opencode]
# It never fails: a test that needs one of them reports its absence.
set -u

folder=$1
shift
for name; do
    case $name in
    codex) package=@agentclientprotocol/codex-acp@2.13.0 ;;
    gemini) package=@google/gemini-cli@0.72.0 ;;
    opencode) package=opencode-ai@1.19.5 ;;
    *) echo "There is no agent $name; the agents are codex, gemini and opencode." >&2 && continue ;;
    esac
    [ "$(cat "$folder/$name/installed" 2>/dev/null)" = "$package" ] && continue
    echo "Installing $package from npm"
    # Gemini CLI's optional packages are compiled from source, and it works without them.
    [ "$name" = gemini ] && omit=--omit=optional || omit=
    if npm install --prefix "$folder/$name" --no-audit --no-fund --loglevel=error $omit "$package" >/dev/null; then
        echo "$package" >"$folder/$name/installed"
    else
        echo "Going on without $name, which npm could not install." >&2
    fi
done
