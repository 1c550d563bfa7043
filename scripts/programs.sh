# shellcheck shell=bash
# Sourced after environment.sh. Fetches the outside programs that tests drive into .tools/programs, where
# tests/programs.py looks. Packages are unpacked and never installed, so this needs no root and starts no service.

PROGRAMS=$TOOLS/programs

# Fails unless the fetched program runs.
show_version() {
    if [ "$1" = traefik ]; then "$PROGRAMS/bin/$1" version; else "$PROGRAMS/bin/$1" --version; fi
}

has_program() { command -v "$1" >/dev/null || show_version "$1" >/dev/null 2>&1; }

# apt-get with lists and downloads of its own, and without the hooks by which an update touches the system.
own_apt() {
    apt-get -q -y -c "$PROGRAMS/apt/hooks.conf" -o Debug::NoLocking=1 -o Acquire::Retries=3 \
        -o "Dir::State::Lists=$PROGRAMS/apt/lists" -o "Dir::Cache=$PROGRAMS/apt" "$@"
}

update_apt_lists() {
    mkdir -p "$PROGRAMS/apt/lists/partial" "$PROGRAMS/apt/archives/partial"
    printf '#clear APT::Update::%s;\n' Pre-Invoke Post-Invoke Post-Invoke-Success >"$PROGRAMS/apt/hooks.conf"
    own_apt update
}

# from_debian PROGRAM PACKAGE PATH: unpacks the package, and those of its dependencies that the machine lacks.
from_debian() {
    local archive folder=$PROGRAMS/debian/$2
    command -v apt-get || return
    if [ ! -d "$folder" ]; then
        [ -d "$PROGRAMS/apt" ] || update_apt_lists || return
        rm -rf "$folder.part" "$PROGRAMS"/apt/archives/*.deb
        # `download` refuses a virtual package, such as Ubuntu's chromium, which stands for a snap.
        mkdir -p "$folder.part" && own_apt download --print-uris "$2" &&
            own_apt install --download-only --reinstall --no-install-recommends "$2" || return
        for archive in "$PROGRAMS"/apt/archives/*.deb; do
            # A newer C library would not run under the machine's own loader.
            [[ $archive == */libc6_* ]] || dpkg-deb -x "$archive" "$folder.part" || return
        done
        mv "$folder.part" "$folder"
    fi
    cat >"$PROGRAMS/bin/$1" <<END
#!/bin/sh
root=\$(realpath "\${0%/*}/../debian/$2")
for folder in "\$root"/lib/*-linux-* "\$root"/usr/lib/*-linux-*; do
    export LD_LIBRARY_PATH="\$folder:\$folder/pulseaudio:\$folder/systemd\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}"
done
export SYSTEMD_UNIT_PATH="\$root/lib/systemd/system:\$root/usr/lib/systemd/system:\${SYSTEMD_UNIT_PATH:-}"
exec "\$root/$3" "\$@"
END
    chmod +x "$PROGRAMS/bin/$1" && show_version "$1" && return
    rm -rf "$folder" # or it would never be fetched again
    return 1
}

# from_conda_forge PROGRAM PACKAGE [VERSION]
from_conda_forge() {
    command -v micromamba || return
    if [ ! -x "$PROGRAMS/conda/$2/bin/$1" ]; then
        rm -rf "$PROGRAMS/conda/$2"
        # It would list the prefix, and keep its caches, in the real home. The user's mirrors and proxies still apply.
        mkdir -p "$PROGRAMS/mamba" && ln -sf ~/.condarc ~/.mambarc "$PROGRAMS/mamba"
        HOME=$PROGRAMS/mamba micromamba create --yes --root-prefix "$PROGRAMS/mamba" --prefix "$PROGRAMS/conda/$2" \
            --override-channels --channel conda-forge "$2${3:+=$3}" || return
    fi
    ln -sf "../conda/$2/bin/$1" "$PROGRAMS/bin/$1" && show_version "$1"
}

# with_optimized_python FOLDER: makes a missing virtual environment on conda-forge's Python, if the machine's own was
# built without optimizations, as pyenv's are. Imports and tracing are most of the tests' time. A failure is no error.
with_optimized_python() (
    local uv python
    local check='import sysconfig; exit("--enable-optimizations" not in sysconfig.get_config_var("CONFIG_ARGS"))'
    if [ -x "$ROOT/$1/bin/python" ] || ! command -v micromamba >/dev/null; then return; fi
    uv=$(find_uv) && cd "$ROOT" || return 0
    if python=$("$uv" python find --system 3.12 2>/dev/null) && "$python" -c "$check"; then return; fi
    say "fetching an optimized Python into $PROGRAMS"
    mkdir -p "$PROGRAMS/bin"
    if ! from_conda_forge python3.12 python 3.12 </dev/null >"$PROGRAMS/python.log" 2>&1 ||
        ! "$uv" venv --quiet --seed --allow-existing --python "$PROGRAMS/conda/python/bin/python3.12" "$1"; then
        say "could not fetch it (see $PROGRAMS/python.log), so the tests will be slower"
    fi
)

fetch_program() {
    case $1 in
    prometheus) from_debian "$1" prometheus usr/bin/prometheus || from_conda_forge "$1" prometheus ;;
    promtool) from_debian "$1" prometheus usr/bin/promtool ;; # conda-forge's package leaves it out
    shellcheck) from_debian "$1" shellcheck usr/bin/shellcheck || from_conda_forge "$1" shellcheck ;;
    systemd-analyze) from_debian "$1" systemd usr/bin/systemd-analyze ;;
    chromium) from_debian "$1" chromium usr/lib/chromium/chromium ;; # usr/bin has a launcher with absolute paths
    grpcurl | traefik) from_conda_forge "$1" "$1" ;;
    esac
}

# Fetches those that the machine lacks. One that cannot be had is named, and is no error.
fetch_programs() {
    local name
    rm -rf "$PROGRAMS/apt" # what a run that was cut short left
    for name in prometheus promtool shellcheck systemd-analyze chromium grpcurl traefik; do
        has_program "$name" && continue
        say "fetching $name into $PROGRAMS"
        mkdir -p "$PROGRAMS/bin"
        rm -f "$PROGRAMS/bin/$name"
        if ! fetch_program "$name" </dev/null >"$PROGRAMS/$name.log" 2>&1; then
            rm -f "$PROGRAMS/bin/$name"
            say "could not fetch $name with apt-get or micromamba (see $PROGRAMS/$name.log); its tests need it on PATH"
            [ -z "${CI:-}" ] || tail -n 20 "$PROGRAMS/$name.log" >&2
        fi
    done
    rm -rf "$PROGRAMS/apt" "$PROGRAMS/mamba"
}

install_node_packages() {
    local folder=$PROGRAMS/node.part
    if ! command -v npm || ! command -v node; then
        from_conda_forge node nodejs 22 || return
        local PATH=$PROGRAMS/conda/nodejs/bin:$PATH
    fi
    rm -rf "$folder" "$PROGRAMS/node" && mkdir "$folder" && cp "$ROOT/tests/package.json" "$folder" &&
        npm install --prefix "$folder" --no-package-lock --ignore-scripts --no-audit --no-fund &&
        mv "$folder" "$PROGRAMS/node"
}

# Installs what tests/package.json lists, unless that is unchanged, and Node if the machine lacks it. A failure is no error.
fetch_node_packages() {
    cmp -s "$ROOT/tests/package.json" "$PROGRAMS/node/package.json" && return
    say "fetching the packages of tests/package.json into $PROGRAMS"
    mkdir -p "$PROGRAMS/bin"
    if ! install_node_packages </dev/null >"$PROGRAMS/node.log" 2>&1; then
        say "could not fetch them with npm (see $PROGRAMS/node.log)"
        [ -z "${CI:-}" ] || tail -n 20 "$PROGRAMS/node.log" >&2
    fi
}
