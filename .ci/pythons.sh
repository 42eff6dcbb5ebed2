# Python 3.11 gets PyMC 5 and ArviZ 0.23; Python 3.12 gets PyMC 6 and ArviZ 1.
VERSIONS=(3.11 3.12)

# Print the interpreter of one version, from the path or else from pyenv.
find_python() {
    local candidate
    for candidate in "python$1" "$(pyenv root 2>/dev/null)/versions/$1".*/bin/python; do
        # A pyenv shim is on the path even when its version is not active, so try to run it.
        "$candidate" -c 'import sys; print(sys.executable)' 2>/dev/null && return
    done
    echo "Python $1 is needed, on the path or under pyenv." >&2
    return 1
}
