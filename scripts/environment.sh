# Sourced by the other scripts. Sets $root, and defines how they get a virtual environment.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# use_venv NAME: creates $root/NAME if needed, and puts it first on PATH.
use_venv() {
    local venv="$root/$1"
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11) and
            "streampack needs Python 3.11 or newer; set PYTHON to one")'
        "${PYTHON:-python3}" -m venv --clear "$venv"
    fi
    export VIRTUAL_ENV="$venv" PATH="$venv/bin:$PATH"
}

# install_checkout [EXTRAS]: an editable install, repeated only when its settings or the C kernels have changed.
install_checkout() {
    local marker="$VIRTUAL_ENV/installed-${1:-base}"
    local inputs=("$root"/{pyproject.toml,setup.py} "$root"/streampack/native/*.[ch])
    if ! cat "${inputs[@]}" | cmp -s - "$marker"; then
        echo "Installing streampack${1:+[$1]} into $VIRTUAL_ENV" >&2
        # The kernels are optional, so an older build of them would hide a compiler's error.
        rm -f "$root"/streampack/native/*.so
        (cd "$root" && python -m pip install --quiet --editable ".${1:+[$1]}")
        cat "${inputs[@]}" >"$marker"
    fi
}
