"""The checks. The suite collects every one in this package."""
