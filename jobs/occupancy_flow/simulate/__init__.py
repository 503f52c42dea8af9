"""Seeded traffic at a junction, for the demo and the tests."""

from jobs.occupancy_flow.simulate.scenes import simulate_scene, simulated_records, write_scenes

__all__ = ["simulate_scene", "simulated_records", "write_scenes"]
