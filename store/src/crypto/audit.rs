//! A record of the algorithms that a process has used, so that a test can show what `fips=on` does
//! and does not use. Only tests keep it.

/// One use of a secret key, or of the FIPS module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Use {
    /// An algorithm that has run outside the provider.
    Outside(&'static str),
    /// A service that the module's indicator has shown to be approved.
    #[allow(dead_code, reason = "the default provider has no indicator")]
    Indicated(&'static str),
}

#[cfg(test)]
pub(crate) static USES: parking_lot::Mutex<std::collections::BTreeSet<Use>> =
    parking_lot::Mutex::new(std::collections::BTreeSet::new());

#[cfg(test)]
pub(super) fn note(what: Use) {
    USES.lock().insert(what);
}

#[cfg(not(test))]
pub(super) fn note(_: Use) {}
