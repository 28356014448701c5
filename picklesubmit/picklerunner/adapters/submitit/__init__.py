"""Making code that was written for submitit work in a task. Nothing here imports submitit."""
