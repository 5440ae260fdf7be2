"""The ways to run a recurrence. Each is one folder."""
