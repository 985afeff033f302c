"""Multi-turn episodes: one loop for every agent and every engine."""
