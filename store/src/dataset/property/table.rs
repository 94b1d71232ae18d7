//! The one table of properties.

use super::values::*;

/// Turns a value as typed into its stored form, or `None` if it is invalid.
type Parser = fn(&str) -> Option<String>;

/// Who sets a property, and where its value is kept.
#[derive(Clone, Copy)]
pub(crate) enum Access {
    ReadOnly,
    /// Inherited by descendants, with a default.
    Inherited(Parser, &'static str),
    /// Of one dataset alone, with a default.
    Local(Parser, &'static str),
    /// It describes ZFS's insides, and changes nothing here. It takes only the values that are true of
    /// cenote, of which the first is the default. Other spellings of one follow it after a `|`.
    Descriptive(&'static [&'static str]),
    /// A size in the dataset's record.
    Limit(Parser),
    /// Part of a dataset's encryption, which is chosen at creation.
    Key(Parser),
    /// Part of a volume's record.
    Volume(Parser),
}

pub(crate) struct Definition {
    pub name: &'static str,
    /// The column heading, which in lower case is also an alias.
    pub heading: &'static str,
    pub is_numeric: bool,
    pub access: Access,
    /// The values that it takes, a read-only one's meaning, or what cenote does about a descriptive one.
    pub values: &'static str,
}

impl Definition {
    /// A value as typed in its stored form, or why it is refused.
    pub(crate) fn parse(&self, value: &str) -> Result<String, String> {
        let parse: Parser = match self.access {
            Access::ReadOnly => return Err("is read-only".into()),
            Access::Descriptive(words) => {
                return spelling_of(value, words).map(Into::into).ok_or_else(|| {
                    format!(
                        "must be {}, not '{}': cenote {}",
                        choice(words),
                        value.escape_debug(),
                        self.values
                    )
                });
            }
            Access::Limit(parse)
            | Access::Inherited(parse, _)
            | Access::Local(parse, _)
            | Access::Key(parse)
            | Access::Volume(parse) => parse,
        };
        parse(value).ok_or_else(|| format!("must be {}, not '{}'", self.values, value.escape_debug()))
    }

    /// The value that it has where nothing sets it, if it is kept as text.
    pub(crate) fn default(&self) -> Option<&'static str> {
        match self.access {
            Access::Inherited(_, default) | Access::Local(_, default) => Some(default),
            Access::Descriptive(words) => words[0].split('|').next(),
            _ => None,
        }
    }
}

/// The values of a descriptive property, in words.
pub(super) fn choice(words: &[&str]) -> String {
    words.iter().filter_map(|word| word.split('|').next()).collect::<Vec<_>>().join(" or ")
}

macro_rules! properties {
    ($($variant:ident: $name:literal, $heading:literal, $numeric:literal, $access:expr, $values:literal;)*) => {
        /// The properties that cenote defines.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Native { $($variant,)* }

        impl Native {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant,)*];

            pub(crate) fn definition(self) -> Definition {
                use Access::{Descriptive, Inherited, Key, Limit, Local, ReadOnly, Volume};
                match self {
                    $(Self::$variant => Definition { name: $name, heading: $heading, is_numeric: $numeric, access: $access, values: $values },)*
                }
            }
        }
    };
}

properties! {
    Name: "name", "NAME", false, ReadOnly, "the full name";
    Type: "type", "TYPE", false, ReadOnly, "filesystem, volume, snapshot or bookmark";
    Creation: "creation", "CREATION", false, ReadOnly, "when it was made";
    Used: "used", "USED", true, ReadOnly, "space that it and its descendants take";
    Available: "available", "AVAIL", true, ReadOnly, "space for more files";
    Referenced: "referenced", "REFER", true, ReadOnly, "space that its files take, shared or not";
    CompressRatio: "compressratio", "RATIO", true, ReadOnly, "size before compression over size after";
    Mounted: "mounted", "MOUNTED", false, ReadOnly, "whether it is mounted: yes or no";
    Origin: "origin", "ORIGIN", false, ReadOnly, "the snapshot that it is a clone of";
    Quota: "quota", "QUOTA", true, Limit(limit), "a size or none";
    Reservation: "reservation", "RESERV", true, Limit(limit), "a size or none";
    VolSize: "volsize", "VOLSIZE", true, Volume(volume_size), "a size above 0, up to 1E";
    VolBlockSize: "volblocksize", "VOLBLOCK", true, Volume(record_size), "a power of two from 4K to 1M";
    RecordSize: "recordsize", "RECSIZE", true, Inherited(record_size, "131072"), "a power of two from 4K to 1M";
    Mountpoint: "mountpoint", "MOUNTPOINT", false, Inherited(mountpoint, "-"), "an absolute path, none, legacy, or default for /NAME";
    Compression: "compression", "COMPRESS", false, Inherited(compression, "on"), "on, off, lz4, zstd, or zstd-1 to zstd-19";
    Dedup: "dedup", "DEDUP", false, Inherited(on_off, "off"), "on or off";
    Copies: "copies", "COPIES", true, Inherited(|it| one_of(it, &["1", "2", "3"]), "1"), "1, 2 or 3";
    ReadOnly: "readonly", "RDONLY", false, Inherited(on_off, "off"), "on or off";
    Atime: "atime", "ATIME", false, Inherited(on_off, "off"), "on or off";
    Relatime: "relatime", "RELATIME", false, Inherited(on_off, "on"), "on or off";
    Devices: "devices", "DEVICES", false, Inherited(on_off, "off"), "on or off";
    Exec: "exec", "EXEC", false, Inherited(on_off, "on"), "on or off";
    SetUid: "setuid", "SETUID", false, Inherited(on_off, "off"), "on or off";
    AllowOther: "allow_other", "ALLOW_OTHER", false, Inherited(|it| one_of(it, &["auto", "on", "off"]), "auto"), "auto, on or off";
    SnapDir: "snapdir", "SNAPDIR", false, Inherited(|it| one_of(it, &["hidden", "visible", "disabled"]), "hidden"), "hidden, visible or disabled";
    CanMount: "canmount", "CANMOUNT", false, Local(|it| one_of(it, &["on", "off", "noauto"]), "on"), "on, off or noauto";
    Sync: "sync", "SYNC", false, Inherited(|it| one_of(it, &["standard", "always", "disabled"]), "standard"), "standard, always or disabled";
    ShareNbd: "sharenbd", "SHARENBD", false, Local(share_place, "off"), "off, /SOCKET, HOST:PORT or HOST:PORT,tls=/DIR";
    CreateTxg: "createtxg", "CREATETXG", true, ReadOnly, "its place in the order of creation";
    RefQuota: "refquota", "REFQUOTA", true, Limit(limit), "a size or none";
    RefReservation: "refreservation", "REFRESERV", true, Limit(limit_or_auto), "a size, none, or for a volume auto";
    Guid: "guid", "GUID", true, ReadOnly, "an identity that survives renames and replication";
    UsedBySnapshots: "usedbysnapshots", "USEDSNAP", true, ReadOnly, "space that only its snapshots hold";
    UsedByDataset: "usedbydataset", "USEDDS", true, ReadOnly, "space that its own files take";
    UsedByChildren: "usedbychildren", "USEDCHILD", true, ReadOnly, "space that its descendants take";
    UsedByRefReservation: "usedbyrefreservation", "USEDREFRESERV", true, ReadOnly, "space that its refreservation keeps and it has not written";
    RefCompressRatio: "refcompressratio", "REFRATIO", true, ReadOnly, "compressratio, of the referenced space alone";
    Written: "written", "WRITTEN", true, ReadOnly, "referenced space written since the snapshot before";
    LogicalUsed: "logicalused", "LUSED", true, ReadOnly, "used, before compression";
    LogicalReferenced: "logicalreferenced", "LREFER", true, ReadOnly, "referenced, before compression";
    Clones: "clones", "CLONES", false, ReadOnly, "the clones of the snapshot, with commas between them";
    ObjsetId: "objsetid", "OBJSETID", true, ReadOnly, "an identity within the pool, which is never used again";
    FilesystemCount: "filesystem_count", "FSCOUNT", false, ReadOnly, "none, as in ZFS where no filesystem_limit is set";
    SnapshotCount: "snapshot_count", "SSCOUNT", false, ReadOnly, "none, as in ZFS where no snapshot_limit is set";
    UserRefs: "userrefs", "USERREFS", true, ReadOnly, "the number of holds on the snapshot";
    DeferDestroy: "defer_destroy", "DEFER_DESTROY", false, ReadOnly, "whether destroy -d has marked the snapshot";
    ResumeToken: "receive_resume_token", "RESUMETOK", false, ReadOnly, "what send -t takes, after a cut receive -s";
    Encryption: "encryption", "ENCRYPTION", false, Key(encryption), "off, on, or aes-{128,192,256}-{ccm,gcm}";
    Cipher: "cipher", "CIPHER", false, ReadOnly, "the cipher suite in use";
    Fips: "fips", "FIPS", false, Key(on_off), "on or off";
    KeyLocation: "keylocation", "KEYLOCATION", false, Key(key_location), "prompt, file:///path, or a path";
    KeyFormat: "keyformat", "KEYFORMAT", false, Key(key_format), "passphrase, hex or raw";
    KeySource: "keysource", "KEYSOURCE", false, Key(key_source), "FORMAT,LOCATION, such as raw,file:///path";
    KdfMemory: "kdfmemory", "KDFMEMORY", true, Key(kdf_memory), "a size from 8M to 4G";
    KdfPasses: "kdfpasses", "KDFPASSES", true, Key(kdf_passes), "a number from 1 to 64";
    Pbkdf2Iters: "pbkdf2iters", "PBKDF2ITERS", true, Key(pbkdf2_iterations), "a number from 100000 to 100000000";
    EncryptionRoot: "encryptionroot", "ENCROOT", false, ReadOnly, "the dataset whose key it uses";
    KeyStatus: "keystatus", "KEYSTATUS", false, ReadOnly, "whether its key is loaded";
    Recrypt: "recrypt", "RECRYPT", false, ReadOnly, "converting or erasing, while a recrypt is unfinished";
    KeyChangeDate: "keychangedate", "KEYCHANGEDATE", false, ReadOnly, "when its key was last set";
    Xattr: "xattr", "XATTR", false, Descriptive(&["on", "sa"]), "always keeps extended attributes, beside a file's inode";
    AclType: "acltype", "ACLTYPE", false, Descriptive(&["posix|posixacl"]), "always enforces POSIX ACLs, and has no others";
    AclInherit: "aclinherit", "ACLINHERIT", false, Descriptive(&["restricted", "passthrough"]), "gives a new file its directory's default POSIX ACL";
    AclMode: "aclmode", "ACLMODE", false, Descriptive(&["groupmask", "passthrough"]), "keeps an ACL's entries on chmod, and changes its mask";
    Checksum: "checksum", "CHECKSUM", false, Descriptive(&["on"]), "checksums every block, with XXH3-128";
    CaseSensitivity: "casesensitivity", "CASE", false, Descriptive(&["sensitive"]), "compares file names byte for byte";
    Normalization: "normalization", "NORMALIZATION", false, Descriptive(&["none"]), "compares file names byte for byte";
    Utf8Only: "utf8only", "UTF8ONLY", false, Descriptive(&["off"]), "takes file names in any encoding";
    LongName: "longname", "LONGNAME", false, Descriptive(&["off"]), "takes file names of up to 255 bytes";
    DnodeSize: "dnodesize", "DNSIZE", false, Descriptive(&["auto"]), "gives each inode the room that it needs";
    Version: "version", "VERSION", false, Descriptive(&["5|current"]), "has one version of file system, which answers to ZFS's last";
    Overlay: "overlay", "OVERLAY", false, Descriptive(&["off"]), "never mounts automatically on a directory that has files in it";
    Nbmand: "nbmand", "NBMAND", false, Descriptive(&["off"]), "has only advisory locks";
    Vscan: "vscan", "VSCAN", false, Descriptive(&["off"]), "does not scan for viruses";
    Zoned: "zoned", "ZONED", false, Descriptive(&["off"]), "does not delegate datasets to namespaces";
    ShareNfs: "sharenfs", "SHARENFS", false, Descriptive(&["off"]), "leaves sharing a mount to the NFS server's own exports";
    ShareSmb: "sharesmb", "SHARESMB", false, Descriptive(&["off"]), "leaves sharing a mount to Samba's own configuration";
    PrimaryCache: "primarycache", "PRIMARYCACHE", false, Descriptive(&["all"]), "lets both data and metadata be cached in memory";
    SecondaryCache: "secondarycache", "SECONDARYCACHE", false, Descriptive(&["none"]), "has no cache devices";
    LogBias: "logbias", "LOGBIAS", false, Descriptive(&["latency"]), "answers fsync from a log in the pool";
    RedundantMetadata: "redundant_metadata", "REDUND_MD", false, Descriptive(&["all"]), "stores all metadata at least twice";
    SpecialSmallBlocks: "special_small_blocks", "SPECIAL_SMALL_BLOCKS", false, Descriptive(&["0"]), "has no special devices";
    VolMode: "volmode", "VOLMODE", false, Descriptive(&["none"]), "makes no device for a volume, which is shared or mounted instead";
    SnapDev: "snapdev", "SNAPDEV", false, Descriptive(&["hidden"]), "makes no device for a volume's snapshot";
    FilesystemLimit: "filesystem_limit", "FSLIMIT", false, Descriptive(&["none"]), "does not limit the number of datasets";
    SnapshotLimit: "snapshot_limit", "SSLIMIT", false, Descriptive(&["none"]), "does not limit the number of snapshots";
    MlsLabel: "mlslabel", "MLSLABEL", false, Descriptive(&["none"]), "has no sensitivity labels";
    Context: "context", "CONTEXT", false, Descriptive(&["none"]), "gives a mount no SELinux context";
    FsContext: "fscontext", "FSCONTEXT", false, Descriptive(&["none"]), "gives a mount no SELinux context";
    DefContext: "defcontext", "DEFCONTEXT", false, Descriptive(&["none"]), "gives a mount no SELinux context";
    RootContext: "rootcontext", "ROOTCONTEXT", false, Descriptive(&["none"]), "gives a mount no SELinux context";
}

impl Native {
    /// The quotas and reservations, which are kept in a dataset's record.
    pub(crate) const LIMITS: [Self; 4] =
        [Self::Quota, Self::RefQuota, Self::Reservation, Self::RefReservation];

    /// Whether it chooses algorithms for the data, so that only `recrypt` can change it.
    pub(super) fn names_suite(self) -> bool {
        matches!(self, Self::Encryption | Self::Fips)
    }

    /// Whether it says where or how a dataset is mounted. Setting one takes the `mount_properties` feature.
    pub(crate) fn concerns_mounts(self) -> bool {
        use Native::*;
        matches!(
            self,
            Mountpoint | CanMount | Exec | SetUid | Devices | AllowOther | SnapDir | Atime | Relatime | Sync
        )
    }

    /// Whether a dataset that does not set it has its parent's value.
    pub(crate) fn is_inherited(self) -> bool {
        match self.definition().access {
            Access::Descriptive(_) => !matches!(self, Self::FilesystemLimit | Self::SnapshotLimit),
            access => matches!(access, Access::Inherited(..)),
        }
    }

    /// Whether it is there for ZFS's sake, so that a list of an object's properties leaves it out unless it is set.
    pub(crate) fn is_for_zfs(self) -> bool {
        use Native::*;
        matches!(self.definition().access, Access::Descriptive(_))
            || matches!(
                self,
                RefCompressRatio | LogicalReferenced | Clones | ObjsetId | FilesystemCount | SnapshotCount
            )
    }

    /// Whether a snapshot shows the value that its dataset has.
    pub(crate) fn is_shown_by_snapshots(self) -> bool {
        use Native::*;
        matches!(self, Devices | Exec | SetUid | Nbmand | Xattr | AclType | PrimaryCache | SecondaryCache)
            || matches!(self, CaseSensitivity | Normalization | Utf8Only | Version)
            || matches!(self, MlsLabel | Context | FsContext | DefContext | RootContext)
    }

    /// Whether a volume has it, or else a file system.
    pub(crate) fn applies(self, is_volume: bool) -> bool {
        use Native::*;
        match self {
            VolSize | VolBlockSize | ShareNbd => is_volume,
            Quota | RefQuota | RecordSize | Mounted | FilesystemLimit | FilesystemCount => !is_volume,
            Xattr | AclType | AclInherit | AclMode | DnodeSize | Version | SpecialSmallBlocks => !is_volume,
            CaseSensitivity | Normalization | Utf8Only | LongName => !is_volume,
            Overlay | Nbmand | Vscan | Zoned | ShareNfs | ShareSmb | MlsLabel => !is_volume,
            Sync => true,
            _ => !(is_volume && self.concerns_mounts()),
        }
    }
}
