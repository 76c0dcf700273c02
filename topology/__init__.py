"""The cluster model, the planner and its checker."""
