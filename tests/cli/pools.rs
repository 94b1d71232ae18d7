//! Pools and the registry.

use crate::support::{Sandbox, noise};

#[test]
fn the_first_five_minutes() {
    let sandbox = Sandbox::new();
    sandbox.write("big.zip", noise(9_000_001, 1));
    sandbox.transcript(
        "
        $ cenote pool create v0123_db ./db.pool
        $ cenote dataset create v0123_db/plain
        $ echo 'correct horse' | cenote dataset create -o encryption=on v0123_db/encr
        $ head -c 32 /dev/urandom > key && chmod 600 key
        $ cenote dataset create -o encryption=aes-256-ccm -o keyformat=raw -o keylocation=file://$PWD/key v0123_db/encr256
        $ cenote get encryption v0123_db/plain v0123_db/encr v0123_db/encr256
        NAME              PROPERTY    VALUE        SOURCE
        v0123_db/encr     encryption  on           local
        v0123_db/encr256  encryption  aes-256-ccm  local
        v0123_db/plain    encryption  off          -
        $ cenote cp-in big.zip v0123_db/encr256
        $ mkdir out && cenote cp-out v0123_db/encr256:/big.zip out/
        $ cmp big.zip out/big.zip
        $ cenote get -H -o value cipher,kdfmemory,kdfpasses v0123_db/encr
        aes-256-gcm
        64M
        3
        ",
    );
}

#[test]
fn a_pool_is_all_in_its_file() {
    Sandbox::with_pool().transcript(
        "
        $ echo kept | cenote cp-in - tank/vault:/note
        $ mv tank.pool moved
        $ cenote ls tank/vault
        cannot open 'tank': $PWD/tank.pool: no such file or directory
        if it has moved, use 'cenote pool import FILE'; to forget it, 'cenote pool export tank'
        [1]
        $ cenote --pool moved cp-out tank/vault:/note -
        kept
        $ CENOTE_HOME=elsewhere CENOTE_POOL=moved cenote list -Ho name
        tank
        tank/plain
        tank/vault
        $ cenote pool import moved && cenote ls tank/vault
        note
        $ cp moved twin && cenote pool import twin
        cannot import 'twin': a pool named 'tank' is already imported from '$PWD/moved'; export it first, or use --pool
        [1]
        $ cenote pool export tank && cenote pool list
        no pools available
        $ cenote list tank
        cannot open 'tank': dataset does not exist
        [1]
        $ cenote pool import twin && cenote pool destroy tank && ls . home/pools
        .:
        home
        key
        moved

        home/pools:
        ",
    );
}

#[test]
fn the_registry_is_in_the_config_directory_by_default() {
    Sandbox::new().transcript(
        "
        $ unset CENOTE_HOME; XDG_CONFIG_HOME=$PWD/config cenote pool create a && ls config/cenote/pools
        a
        $ unset CENOTE_HOME; HOME=$PWD cenote pool create b && ls .config/cenote/pools
        b
        ",
    );
}

#[test]
fn create_overwrites_only_when_forced() {
    Sandbox::new().transcript(
        "
        $ echo precious > file && cenote pool create a file
        cannot create 'a': 'file' is not empty; use -f to overwrite it
        [1]
        $ cat file
        precious
        $ cenote pool create -f a file && cenote pool create a other
        cannot create 'a': pool already exists, in '$PWD/file'
        [1]
        $ cenote pool create -f b file && cenote pool list -Ho name
        b
        ",
    );
}

#[test]
fn size_status_and_history() {
    Sandbox::new().transcript(
        "
        $ cenote pool create -o size=64M -O compression=ZSTD tank && cenote pool create other
        $ cenote pool list -o name,size,capacity,dedupratio,health tank
        NAME  SIZE  CAP  DEDUP  HEALTH
        tank   64M   0%  1.00x  ONLINE
        $ cenote pool set size=1.5G tank && cenote pool get size,health tank
        NAME  PROPERTY  VALUE   SOURCE
        tank  size      1.50G   local
        tank  health    ONLINE  -
        $ cenote pool list -Hpo size tank
        1610612736
        $ cenote pool list -jo name
        [
          {\"name\":\"other\"},
          {\"name\":\"tank\"}
        ]
        $ cenote pool status tank | grep -E 'pool:|state:|errors:'
          pool: tank
         state: ONLINE
        errors: No known data errors
        $ cenote pool history tank | sed -E 's/^[-0-9]+[.][0-9:]+ //'
        History for 'tank':
        cenote pool create -o size=67108864 -O compression=zstd tank
        cenote pool set size=1610612736 tank
        ",
    );
}

#[test]
fn status_x_shows_only_pools_with_a_problem() {
    Sandbox::with_pool().transcript(
        "
        $ cenote pool create safe mirror a b && cenote pool status -x && cenote pool status -x tank
        all pools are healthy
        pool 'tank' is healthy
        $ rm b; cenote pool status -x 2>/dev/null | grep 'pool:\\|state:\\|healthy'
          pool: safe
         state: DEGRADED
        ",
    );
}
