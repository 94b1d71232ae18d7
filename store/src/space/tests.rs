//! The allocator against a model.
