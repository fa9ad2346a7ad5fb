# What the demo and the cases share: an empty repository that is thrown away afterwards, and `step`.
set -euo pipefail

examples=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/project"
cd "$scratch/project"
export GIT_CONFIG_GLOBAL=/dev/null
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 # the examples need none of those for testyard's own tests
unset TESTYARD_HOME TESTYARD_DATABASE TESTYARD_SITE
git init --quiet --initial-branch main

# write FILE <<TEXT
write() {
    mkdir -p "$(dirname "$1")"
    cat >"$1"
}

commit() {
    git add --all
    git -c user.name=example -c user.email=example@example.org commit --quiet --message "$1"
}

# step STATUS TITLE ARGUMENT...
step() {
    local expected=$1 status=0
    printf '\n# %s\n$ testyard %s\n' "$2" "${*:3}"
    testyard "${@:3}" 2>&1 | tee "$scratch/said" || status=$?
    if ((status != expected)); then
        echo "expected exit status $expected, got $status" >&2
        exit 1
    fi
}

# Holds the last step to its title.
said() {
    if ! grep --quiet --fixed-strings -- "$1" "$scratch/said"; then
        echo "expected it to say: $1" >&2
        exit 1
    fi
}
