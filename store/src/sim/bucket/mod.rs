//! Pools in a bucket: the real cache and publisher, on hostile disks and against an unreliable server.
//!
//! A seed fixes the operations and the mishaps. It does not fix the order of the publisher's threads.

mod faults;
mod machine;
mod mounts;
mod run;
mod service;
mod untrusted;
