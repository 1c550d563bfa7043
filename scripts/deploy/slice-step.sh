#!/usr/bin/env bash
# Run as root on a host of a slice, in a release's folder. Does one step of a deploy; slices.py has their order.
set -euo pipefail
# shellcheck source=scripts/deploy/host.sh
source source/scripts/deploy/host.sh

[ "$1" = await ] || begin # which takes the lock, and a wait is ended by a `stop`
case $1 in
prepare) if runs_release; then exit 10; else prepare; fi ;;
stop) stop_service ;;
start) start_service "$home/releases/$2" ;;
await) await_up ;;
keep) keep_release ;;
disable) [ ! -e "$unit" ] || systemctl disable --quiet --now jaxserve ;;
*) exit 1 ;;
esac
