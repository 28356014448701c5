"""Importing the user's code as it was at submission, and seeding its random generators."""
