"""``ps.search`` on the client: checking what the user asks for, before anything is queued."""
