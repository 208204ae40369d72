"""The main job: filling gaps."""
