"""Measures which parts of a state were seen and which were made up, and whether its records can be trusted."""
