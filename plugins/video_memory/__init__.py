"""A pose-conditioned video model with earlier frames as context, on which the retrieval losses are evaluated."""
