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

# Has the program WRITER serve POOL, sync a file in DATASET and be killed. READER must find the file in the intent log.
# It needs a directory `mount`, and keeps the server's process id in `server` meanwhile.
exchange_log() {
    local writer=$1 reader=$2 pool=$3 dataset=$4 line
    "$writer" serve "$pool" 2> "$pool.log" &
    server=$!
    until grep -qs 'serves the pool' "$pool.log"; do kill -0 "$server"; sleep 0.05; done
    "$writer" mount "$dataset" mount
    for line in first second; do echo "$line" >> mount/logged && sync mount/logged; done
    kill -9 "$server"
    wait "$server" 2> /dev/null || true
    server=
    fusermount3 -uz mount
    same "$("$reader" cp-out "$dataset:/logged" - | xargs)" "first second"
}

# Has READER copy FILE to TARGET, and expects it to share the records of an earlier copy in POOL.
exchange_records() {
    local reader=$1 pool=$2 file=$3 target=$4 ratio
    percent() { cenote pool get -H -o value dedupratio "$pool" | tr -dc 0-9; }
    ratio=$(percent)
    "$reader" cp-in "$file" "$target"
    (($(percent) > ratio)) || fail "the copy in $target shares no record"
}
