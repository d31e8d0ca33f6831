"""The ablation of the retrieval losses: its rows, its runs and its table."""
