"""Writing and scoring submissions to the Occupancy and Flow challenge."""
