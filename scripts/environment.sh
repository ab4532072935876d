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

# install_checkout [EXTRAS]: an editable install, repeated only when pyproject.toml has changed.
install_checkout() {
    local marker="$VIRTUAL_ENV/installed-${1:-base}"
    if ! cmp -s "$root/pyproject.toml" "$marker"; then
        echo "Installing streampack${1:+[$1]} into $VIRTUAL_ENV" >&2
        (cd "$root" && python -m pip install --quiet --editable ".${1:+[$1]}")
        cp "$root/pyproject.toml" "$marker"
    fi
}
