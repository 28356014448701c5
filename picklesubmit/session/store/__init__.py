"""Reading and writing a sweep's files."""
