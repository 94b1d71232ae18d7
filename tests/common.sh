# What the scripts here share. They set `project` first.

# Installs the Debian packages that are missing.
install_packages() {
    local package missing=()
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2> /dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]} == 0)) && return
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "${missing[@]}" > /dev/null
}

# Sets `python` to an interpreter that has the packages of read_pool.py, after installing those from PyPI.
install_reader() {
    local environment=$project/target/python
    [[ -x $environment/bin/pip ]] || python3 -m venv "$environment"
    "$environment/bin/pip" install --quiet --disable-pip-version-check argon2-cffi blake3 cryptography lz4 xxhash zstandard
    export python=$environment/bin/python PYTHONDONTWRITEBYTECODE=1
}

# Copies out all that an unpacked frozen archive lists, with the cenote command that is given, and compares it.
compare_frozen() {
    local dataset key options
    while read -r dataset key; do
        options=()
        [[ $key == - ]] || options=(--key-file "keys/$key")
        if [[ -f expected/$dataset.files/volume ]]; then
            mkdir found && "$@" cp-out "${options[@]}" "$dataset" found/volume
        else
            "$@" cp-out -r "${options[@]}" "$dataset:/" found
        fi
        diff -r --no-dereference "expected/$dataset.files" found
        rm -r found
    done < contents
}

fail() { echo "$*" >&2; exit 1; }
same() { [[ $1 == "$2" ]] || fail "expected '$2', and found '$1'"; }

# Enters a new directory that has the pool `tank` and a raw key in `key`, with `cenote` on the PATH.
# At exit it calls `before_unmounting`, unmounts all within the directory, and removes it.
make_workplace() {
    if [[ -z ${CENOTE:-} ]]; then
        cargo build --quiet --release --manifest-path "$project/Cargo.toml"
        CENOTE=$project/target/release/cenote
    fi
    PATH=$(dirname "$(realpath "$CENOTE")"):$PATH
    workplace=$(realpath "$(mktemp -d)")
    trap remove_workplace EXIT
    chmod 755 "$workplace"
    cd "$workplace" || exit
    export CENOTE_HOME=$workplace/home
    unset CENOTE_POOL
    (umask 077 && head -c 32 /dev/urandom > key)
    cenote pool create tank
}

remove_workplace() {
    before_unmounting
    cd /
    findmnt -rno TARGET | { grep "^$workplace/" || true; } | xargs -r umount -l
    wait
    rm -rf "$workplace"
}
