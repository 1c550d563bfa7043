# shellcheck shell=bash
# What install.sh and slice-step.sh do to a VM. Sourced as root, in a folder that holds an unpacked release.
#
#   releases/NAME/source     the checkout, with its own .venv
#   releases/NAME/settings   options, keys and the token, for root and the server's group alone
#   current, proven          links to the release that systemd runs, and to the last one that came up
#   cache                    weights and compiled steps: all that the server may write
umask 022

home=${DESTDIR:-}/opt/jaxserve
unit=${DESTDIR:-}/etc/systemd/system/jaxserve.service
release=$home/releases/$(cat name)
start_seconds=3600

say() { echo "jaxserve: $*" >&2; }
property() { systemctl show jaxserve --value --property="$1"; }
log_of() { journalctl --quiet --output=cat --no-pager "_SYSTEMD_INVOCATION_ID=$1"; }
says_up() { grep -E '(^[0-9:]+ INFO |"message": ")(SERVING|FOLLOWING)\b' >/dev/null; }

add_user() {
    getent passwd jaxserve >/dev/null ||
        useradd --system --user-group --no-create-home --home-dir "$home/cache" --shell /usr/sbin/nologin jaxserve
    mkdir -p "$home/cache"
    chown -R -h jaxserve:jaxserve "$home/cache" # on a VM made again for an old disk, the user's number may be new
}

copy_release() {
    if [ ! -d "$release" ]; then
        rm -rf "$release.part"
        cp -a . "$release.part"
        chmod 750 "$release.part/settings"
        ln -s "$home/tools" "$release.part/source/.tools"
        mv "$release.part" "$release"
    fi
    chown -R root:jaxserve "$home"/releases/*/settings
}

install_packages() (
    # shellcheck source=scripts/environment.sh
    source "$release/source/scripts/environment.sh"
    if [ "$(accelerator_extra "${DESTDIR:-}")" != tpu ]; then
        say "this VM shows no TPU device"
        return 2
    fi
    # By default uv keeps the Python that it downloads in root's home, where the server could not read it.
    export UV_PYTHON_INSTALL_DIR=$home/tools/python UV_CACHE_DIR=$home/tools/cache
    set_up .venv --compile-bytecode '.[tpu]' || return 1
)

fetch_weights() (
    cd "$release/settings" &&
        runuser -u jaxserve -- env HOME="$home/cache" XDG_CACHE_HOME="$home/cache" HF_TOKEN_PATH="$PWD/hf-token" \
            "$release/source/.venv/bin/python" -P "$release/source/scripts/deploy/prefetch.py"
)

# Shows the new server's log until it is up or ends. The log tells that whatever the ports and certificates are.
await_up() {
    local run log alive shown=0 deadline=$((SECONDS + start_seconds))
    run=$(property InvocationID)
    while [ "$SECONDS" -lt "$deadline" ]; do
        alive=yes
        if [ "$(property ActiveState)" != active ] || [ "$(property InvocationID)" != "$run" ]; then
            alive=no
            journalctl --sync
        fi
        log=$(log_of "$run")
        [ "${#log}" -le "$shown" ] || printf '%s\n' "${log:shown}"
        [ -z "$log" ] || shown=$((${#log} + 1))
        [ "$alive" = yes ] || return 1
        if says_up <<<"$log"; then return 0; fi
        sleep 1
    done
    say "the server was not serving after $start_seconds s"
    return 1
}

runs_release() {
    [ "$(readlink "$home/current")" = "$release" ] && [ "$(property ActiveState)" = active ] &&
        log_of "$(property InvocationID)" | says_up
}

# Leaves the running server alone. Exits with 2 for a mistake in the settings.
prepare() {
    add_user
    copy_release
    install_packages && fetch_weights && return
    local status=$?
    say "the service was left as it was"
    exit "$((status == 2 ? 2 : 1))"
}

stop_service() { [ ! -e "$unit" ] || systemctl stop jaxserve; }

start_service() {
    [ -d "$1" ] && ln -sfn "$1" "$home/current" &&
        sed "s/^TimeoutStopSec=.*/TimeoutStopSec=$(cat "$1/settings/stop-seconds")/" \
            "$1/source/scripts/deploy/jaxserve.service" >"$unit" &&
        systemctl daemon-reload && systemctl enable --quiet jaxserve && sync --file-system "$unit" "$home" &&
        systemctl start jaxserve
}

keep_release() {
    ln -sfn "$release" "$home/proven"
    find "$home/releases" -mindepth 1 -maxdepth 1 ! -name "${release##*/}" -exec rm -rf {} +
}

# A laptop that goes away must not leave the server half replaced, so nothing after this depends on its reading.
begin() {
    mkdir -p "$home/releases" "$home/tools"
    trap '' HUP
    exec > >(tee -p -a "$home/install.log") 2>&1 </dev/null
    exec 9>"$home/lock"
    flock --nonblock 9 || { say "waiting for another deploy to end" && flock 9; }
}
