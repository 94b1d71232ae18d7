#!/usr/bin/env bash
# Builds cenote for aarch64 on an x86-64 machine, and tests it under qemu.
#
#   tests/arm.sh [CHECK...]
#
# CHECK is any of: ciphers lint frozen exchange, which all run by default.
# It installs qemu-user and a cross compiler, which takes root and Debian, and Rust for aarch64 from conda-forge.
# CENOTE names the x86-64 binary to use; TMPDIR is where the work is done.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
checks=(ciphers lint frozen exchange)
(($# == 0)) || checks=("$@")

# shellcheck source=tests/common.sh
source "$project/tests/common.sh"
[[ $(uname -m) == x86_64 ]] || fail "this compares aarch64 with x86-64, and must run on the latter"
install_packages qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross fuse3 xz-utils

# A standard library works only with the compiler that built it, and conda-forge's may lag the project's.
target=aarch64-unknown-linux-gnu version=1.94.0
rust=$project/target/tools/arm-rust builds=$project/target/arm
[[ -d $rust/lib/rustlib/$target ]] || micromamba create --yes --quiet --no-deps --prefix "$rust" --channel conda-forge \
    {rust,"rust-std-$target",rust-std-x86_64-unknown-linux-gnu}"=$version"

# That version has what the next one stabilised, but only behind feature gates. This wrapper opens them.
mkdir -p "$builds"
cat > "$builds/rustc-wrapper" << 'END'
#!/bin/bash
RUSTC_BOOTSTRAP=1 exec "$@" '-Zcrate-attr=feature(atomic_try_update,cfg_select,cold_path,if_let_guard,ptr_as_ref_unchecked)'
END
chmod +x "$builds/rustc-wrapper"

# This CPU has AES and PMULL and nothing later than ARMv8.0, so a newer instruction would be a fault.
export QEMU_CPU=cortex-a72 QEMU_LD_PREFIX=/usr/aarch64-linux-gnu

# cross_cargo DIRECTORY COMMAND ARGUMENT...
cross_cargo() (
    cd "$1"
    export PATH=$rust/bin:$PATH RUSTC_WRAPPER=$builds/rustc-wrapper CARGO_TARGET_DIR=$builds
    export CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=false
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_{LINKER=aarch64-linux-gnu-gcc,RUNNER=qemu-aarch64}
    cargo "$2" --quiet --ignore-rust-version --target "$target" "${@:3}"
)

server=
before_unmounting() { [[ -z $server ]] || kill "$server"; }
make_workplace
umask 077

# The cipher module is built as a crate of its own, since optimising the whole store would take many minutes.
check_ciphers() {
    local crate=$builds/ciphers source=$project/store/src
    mkdir -p "$crate/crypto"
    cp "$project/Cargo.lock" "$crate"
    cat > "$crate/Cargo.toml" <<- END
		package = { name = "ciphers", edition = "2024" }
		lib = { path = "lib.rs", doctest = false }
		[workspace]
		[dependencies]
		$(grep -E '^(aes|aes-gcm|argon2|ccm|memmap2|parking_lot|ring|subtle) =' "$project/store/Cargo.toml")
		$(grep -E '^(fastrand|zeroize) =' "$project/Cargo.toml")
		rustix = { version = "1", features = ["param"] }
	END
    ln -sf "$source/format/cipher.rs" "$crate/format.rs"
    ln -sf "$source"/crypto/{aead,audit.rs,locked.rs} "$crate/crypto"
    cat > "$crate/lib.rs" <<- END
		#![allow(dead_code)]
		mod format;
		mod crypto { mod aead; mod audit; mod locked; mod random { pub use fastrand::fill; } }
	END
    CENOTE_REQUIRE_KERNEL=armv8-aes cross_cargo "$crate" test --release -- --format pretty | tee ciphers.log
    grep -q 'gets_no_portable_kernel ... ok' ciphers.log || fail "no test has checked the choice of kernel"
}

check_lint() { cross_cargo "$project" clippy --workspace --all-targets --locked -- -D warnings; }

# Makes the commands `x86` and `arm`. They are files and not functions, so that a server's id is its own.
make_commands() {
    [[ ! -d commands ]] || return 0
    cross_cargo "$project" build --locked
    mkdir commands
    printf '#!/bin/bash\nexec cenote "$@"\n' > commands/x86
    printf '#!/bin/bash\nexec qemu-aarch64 %q "$@"\n' "$builds/$target/debug/cenote" > commands/arm
    chmod +x commands/*
    PATH=$workplace/commands:$PATH
}

check_frozen() {
    local archive name dataset stream
    make_commands
    for archive in "$project"/testdata/*/*.tar.xz; do
        name=$(basename "$archive" .tar.xz)
        [[ $name != bucket-* ]] || continue # Those need a server.
        (
            cd "$(mktemp -dp "$workplace")"
            export CENOTE_HOME=$PWD/home
            tar xf "$archive" --no-same-owner --warning=no-timestamp
            if [[ $name == streams ]]; then
                cut -d ' ' -f 2 streams/order | cut -d / -f 1 | sort -u | xargs -n 1 arm pool create
                while read -r stream dataset; do arm receive "$dataset" < "streams/$stream"; done < streams/order
            else
                arm pool import "$name".*
            fi
            compare_frozen arm
            arm pool list -Ho name | xargs -n 1 arm pool check > /dev/null
        )
        echo "$name is as expected"
    done
}

# Has READER read the snapshot of each dataset beneath PARENT.
verify() {
    local reader=$1 parent=$2 cipher
    for cipher in "${ciphers[@]}"; do
        "$reader" cp-out -r "$parent/$cipher@1:/tree" found 2> reader.log || fail "$(< reader.log)"
        diff -r tree found
        rm -r found
    done
}

exchange() {
    local writer=$1 reader=$2 pool=$1 codecs=(lz4 zstd off) cipher options turn=0
    "$writer" pool create "$pool" raidz3 "$pool".{1..6}
    "$writer" create -o dedup=on "$pool/data"
    for cipher in "${ciphers[@]}"; do
        case $cipher in
            off) options=() ;;
            fips) options=(-o fips=on -o pbkdf2iters=100000 -o keylocation=phrase) ;;
            aes-256-ccm) options=(-o "encryption=$cipher" -o kdfmemory=8M -o keylocation=phrase) ;;
            *) options=(-o "encryption=$cipher" -o keyformat=raw -o keylocation=key) ;;
        esac
        "$writer" create "${options[@]}" -o "compression=${codecs[turn++ % 3]}" "$pool/data/$cipher"
        "$writer" cp-in -r tree "$pool/data/$cipher"
    done
    "$writer" snapshot -r "$pool/data@1"
    # A scrub checks all parity, and would say that it had repaired any that differs.
    "$reader" pool scrub --decrypt "$pool" | grep 'repaired 0B, no errors'

    # Each finds the other's records by their fingerprints.
    for cipher in off fips aes-192-gcm; do
        exchange_records "$reader" "$pool" tree/large "$pool/data/$cipher:/third"
    done

    "$writer" send -R "$pool/data@1" | "$reader" receive "tank/$pool"
    for cipher in "${ciphers[@]:1}"; do
        x86 set "keylocation=$(x86 get -Ho value keylocation "$pool/data/$cipher")" "tank/$pool/$cipher"
    done
    verify "$reader" "tank/$pool"

    exchange_log "$writer" "$reader" "$pool" "$pool/data/aes-128-ccm"

    # With half of the members gone, the reader depends on the writer's parity.
    rm "$pool".{1,3,5}
    verify "$reader" "$pool/data"
    echo "$reader has read what $writer wrote"
}

check_exchange() {
    local ciphers=(off fips aes-{128,192,256}-{ccm,gcm})
    make_commands
    echo 'correct horse battery' > phrase
    mkdir tree mount
    # Parity turns to its SIMD code only after the first MiB.
    head -c 1200007 /dev/urandom | tee tree/twin > tree/large
    seq 99999 > tree/text
    echo small > tree/smäll
    exchange arm x86
    exchange x86 arm
}

for check in "${checks[@]}"; do
    SECONDS=0
    "check_$check"
    echo "$check: passed in $SECONDS s"
done
