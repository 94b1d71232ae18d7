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
