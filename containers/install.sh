#!/bin/sh
# Installs the agent as an image is built, and never changes the base's Dask.
# $1 names its extras, and $2 more packages for a base that has no Dask.
set -euf
home=/opt/dask-agent
package="$home/source${1:+[$1]}"
# shellcheck disable=SC2086  # a list of words
set -- ${2:-}
export PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore

is_recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; }

make_environment() {
    for candidate in "$python" python3.14 python3.15 python3.13 python3.12 python3.11 python3.10; do
        if is_recent "$candidate" && "$candidate" -m venv --clear "$1"; then return; fi
    done
    if command -v conda >/dev/null; then
        conda create --yes --prefix "$1" python=3.14 pip
    else
        apt-get update && apt-get install --yes --no-install-recommends python3-venv
        rm -rf /var/lib/apt/lists/*
        /usr/bin/python3 -m venv --clear "$1"
    fi
}

python=$(command -v python || command -v python3 || echo none)
dask=$("$python" -c 'import distributed; print(distributed.__version__)' 2>/dev/null || true)
oldest=$(printf '%s\n' "$dask" 2024.8 | sort -V | head -n 1)

if [ -z "$dask" ] && is_recent "$python" && "$python" -m pip install "$package" "$@"; then
    : # Beside the base's other packages, which tasks will want.
elif [ -z "$dask" ]; then
    make_environment $home/main
    python=$home/main/bin/python
    "$python" -m pip install "$package" "$@"
elif [ "$oldest" = 2024.8 ] && is_recent "$python"; then
    "$python" -m pip list --format=freeze | grep -iE '^(dask|distributed|rapids)[^=]*==' >$home/kept.txt
    PIP_BREAK_SYSTEM_PACKAGES=1 "$python" -m pip install --constraint $home/kept.txt "$package"
else
    # Too old for us: the agent gets a Dask of its own, and guards the base's.
    make_environment $home/guard
    $home/guard/bin/python -m pip install $home/source
    agents_python=$home/guard/bin/python
    mkdir -p $home/main/bin
    ln -s $home/guard/bin/dask-agent $home/main/bin/
fi

agents_python=${agents_python:-$python}

# Official images ship no bytecode, and a read-only root cannot keep what it compiles.
for each in "$python" "$agents_python"; do
    [ -x "$each" ] || continue
    "$each" -c 'import sysconfig as s; print(s.get_path("stdlib"), s.get_path("purelib"))' |
        xargs "$each" -m compileall -qq -j 0 || true
done
"$agents_python" -m dask_agent.readahead

ln -sfn "$("$agents_python" -c 'from dask_agent.cli.entrypoint import SHIMS; print(SHIMS)')" $home/shims

# Libraries look their user up, and fail if it has no name.
grep -q '^[^:]*:[^:]*:10001:' /etc/passwd || echo 'dask:x:10001:10001::/tmp:/bin/sh' >>/etc/passwd
grep -q '^[^:]*:[^:]*:10001:' /etc/group || echo 'dask:x:10001:' >>/etc/group
