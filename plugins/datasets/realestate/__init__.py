"""RealEstate10K (Zhou et al., 2018) and ACID (Liu et al., 2021), which share their formats."""
