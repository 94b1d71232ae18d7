//! The tree against a map.
