"""What a sweep has cost, and what the next run should ask for. It needs no accounting database."""
