"""Queueing the rest of a sweep as room comes free, and tasks that go again with more."""
