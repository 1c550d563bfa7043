#!/usr/bin/env bash
# Run as root on a single host, in a folder that holds an unpacked release. Makes it the one that systemd runs.
# The old server runs on until the new one is installed and has its weights, and comes back if the new one fails.
set -euo pipefail
# shellcheck source=scripts/deploy/host.sh
source source/scripts/deploy/host.sh

# Only one process can hold a TPU, so the old server drains and ends before the new one starts.
switch_to() { stop_service && start_service "$1" && await_up; }

roll_back() {
    local proven
    proven=$(readlink "$home/proven") || true
    if [ "$proven" = "$release" ]; then
        say "this release has served before and does not now; systemd goes on trying"
    elif [ -z "$proven" ]; then
        systemctl disable --quiet --now jaxserve
        say "the server did not start, and is stopped; its options are kept for the next deploy to mend"
    elif say "the new server did not start; going back to the last one" && switch_to "$proven"; then
        say "the last release is serving again"
    else
        say "the last release did not start either; systemd goes on trying"
    fi
}

begin
if runs_release; then
    say "nothing has changed, so the server runs on"
else
    prepare
    if ! switch_to "$release"; then
        roll_back
        exit 1
    fi
fi
keep_release
