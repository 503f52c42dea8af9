"""The loop that trains every job, what it saves, and the evaluation that only validates."""
