# What the scripts that make frozen sets share. They source it in an empty directory, with `set` naming where the archives go.
# It leaves secrets in `keys`, sample files in `small` and `wide`, and the mount point `m`.

export CENOTE_HOME=$PWD/home
unset CENOTE_POOL
umask 077
mkdir keys m
head -c 40 /dev/urandom > keys/raw
od -An -N32 -tx1 /dev/urandom | tr -d ' \n' > keys/hex
printf 'cafe\xcc\x81 by the sinkhole\n' > keys/passphrase # Not in NFC.
echo 'the retired passphrase' > keys/retired
umask 022

# Text that compresses well, and differs from one record to the next.
text() { seq -f "%g $1 $(printf '%0120d' 0)" "$2"; }

# Notes that DATASET, which KEY opens, must hold what the directory does.
expect() {
    echo "$1 $2" >> contents
    mkdir -p "expected/$(dirname "$1")"
    cp -a "$3" "expected/$1.files"
}

with() { if [[ $1 == - ]]; then cenote "${@:2}"; else cenote --key-file "keys/$1" "${@:2}"; fi; }
fill() { with "$2" cp-in -r "$3"/* "$1:/"; expect "$@"; }

# Makes DATASET with KEY, which is named for its format, and fills it from a directory.
dataset() {
    local options=()
    [[ $2 == - ]] || options=(-o "keyformat=$2")
    [[ $2 != passphrase ]] || options+=(-o kdfmemory=8M -o kdfpasses=2)
    for setting in "${@:4}"; do options+=(-o "$setting"); done
    with "$2" create "${options[@]}" "$1"
    fill "$1" "$2" "$3"
}

# Packs files, with what is expected of them and the keys, as NAME.tar.xz.
freeze() {
    find "${@:2}" -type f -exec fallocate --dig-holes {} \;
    tar --create --sparse --xattrs --format=pax --sort=name --owner=0 --group=0 --numeric-owner \
        contents expected keys "${@:2}" | xz > "$set/$1.tar.xz"
    rm -r contents expected
}

# Writes the stream NAME, and notes that it is to be received as DATASET after those before it.
send() { echo "$1.stream $2" >> streams/order; cenote send "${@:3}" > "streams/$1.stream"; }

# Mounts DATASET with KEY on `m`, and sets `server` to the id of the process.
serve() {
    local key=() deadline=$((SECONDS + 60))
    [[ $2 == - ]] || key=(--key-file "keys/$2")
    cenote "${key[@]}" mount --foreground "$1" m > /dev/null &
    server=$!
    until findmnt m > /dev/null; do ((SECONDS < deadline)); sleep 0.1; done
}

kill_server() {
    kill -9 "$server"
    wait "$server" 2> /dev/null || true
}

mkdir small wide
echo 'stored in its leaf' > small/inline
text small 150 > small/records
head -c 4200 /dev/urandom > small/noise
text wide 350 > wide/stripes
cp small/inline wide
