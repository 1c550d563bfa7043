# shellcheck shell=bash
# Sourced by the other scripts. Makes a virtual environment inside the checkout, from nothing but a stock python3.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TOOLS=$ROOT/.tools
# Many images set this. uv installs no bytecode, so every process would then compile JAX and transformers again.
unset PYTHONDONTWRITEBYTECODE

say() { echo "jaxserve: $*" >&2; }

# Prints the extra that suits this machine's device files: tpu, cuda, cuda12 or nothing.
# The argument is the root of the file system, for tests.
accelerator_extra() {
    local root=${1:-} major
    if [ -e "$root/dev/nvidiactl" ] || compgen -G "$root/dev/nvidia[0-9]*" >/dev/null; then
        major=$(grep -sE -m1 -o ' [0-9]{3}\.[0-9]+' "$root/proc/driver/nvidia/version" | head -n1 | tr -d ' ' || true)
        if [ -n "$major" ] && [ "${major%%.*}" -lt 580 ]; then echo cuda12; else echo cuda; fi
    # Older TPUs are /dev/accel0. Newer ones are under /dev/vfio, as other devices can be, so the maker is checked too.
    elif [ -e "$root/dev/accel0" ] || { compgen -G "$root/dev/vfio/[0-9]*" >/dev/null &&
        grep -qsx 0x1ae0 "$root"/sys/bus/pci/devices/*/vendor; }; then
        echo tpu
    fi
}

# Prints a place from which Python can import pip, for a Python that has none installed.
borrow_pip() {
    python3 -c 'import ensurepip, glob; print(glob.glob(ensurepip.__path__[0] + "/_bundled/pip-*.whl")[0])' && return
    # Debian and Ubuntu leave out ensurepip too. Their package of it can be unpacked without being root.
    local apt=(-qq -o "Dir::State::Lists=$TOOLS/apt/lists" -o "Dir::Cache=$TOOLS/apt/cache")
    mkdir -p "$TOOLS/apt/lists/partial" && cd "$TOOLS/apt" || return
    apt-get "${apt[@]}" update >&2
    apt-get "${apt[@]}" download python3-pip-whl >&2 && dpkg-deb -x python3-pip-whl_*.deb . &&
        ls "$TOOLS"/apt/usr/share/python-wheels/pip-*.whl
}

# Prints the path of a uv that runs, fetching one if need be.
find_uv() {
    local uv pip=''
    for uv in "$TOOLS/bin/uv" uv; do
        # An old uv has no dependency groups, and a pyenv shim may be on the path and still not run.
        if (cd "$ROOT" && "$uv" pip install --help | grep -e --group) >/dev/null 2>&1; then
            command -v "$uv"
            return
        fi
    done
    say "fetching uv into $TOOLS"
    mkdir -p "$TOOLS"
    cd / || return # away from .python-version, which would send pyenv to a Python that it may not have
    if python3 -m pip --version >/dev/null 2>&1 || pip=$(borrow_pip 2>"$TOOLS/pip.log"); then
        PYTHONPATH=$pip PIP_ROOT_USER_ACTION=ignore PIP_REQUIRE_VIRTUALENV=0 \
            python3 -m pip install --quiet --upgrade --only-binary :all: --target "$TOOLS" 'uv>=0.7' >&2
    fi
    if [ ! -x "$TOOLS/bin/uv" ]; then
        say "could not fetch uv; check the network, or install uv or pip yourself, and run this again"
        return 1
    fi
    echo "$TOOLS/bin/uv"
}

# set_up FOLDER ARGUMENT...: installs with `uv pip install ARGUMENT...`, unless nothing has changed since last time.
set_up() (
    local folder=$ROOT/$1 stamp uv
    shift
    stamp="$ROOT $* $(cksum <"$ROOT/pyproject.toml")"
    if [ -x "$folder/bin/python" ] && [ "$(cat "$folder/.installed" 2>/dev/null)" = "$stamp" ]; then
        return
    fi
    uv=$(find_uv) || return
    cd "$ROOT" || return
    say "installing into $folder"
    if [ ! -x "$folder/bin/python" ] && ! "$uv" venv --quiet --seed --allow-existing --python 3.12 "$folder" &&
        ! (cd / && "$uv" venv --quiet --seed --allow-existing --python '>=3.12' "$folder"); then
        say "found no Python 3.12 or later, and could not download one; install it and run this again"
        return 1
    fi
    "$uv" pip install --python "$folder/bin/python" "$@" 2> >(grep -v '^ [-+~] ' >&2) || return
    echo "$stamp" >"$folder/.installed"
)
