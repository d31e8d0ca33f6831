"""The surfel representation: oriented discs, rendered by weighted splatting."""
