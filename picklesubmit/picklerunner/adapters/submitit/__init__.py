"""What code that was written for submitit expects of its task. Nothing here imports submitit."""
