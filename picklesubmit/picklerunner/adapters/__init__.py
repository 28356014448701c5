"""Making other libraries work in a task. Each adapter is applied when a task imports its library."""
