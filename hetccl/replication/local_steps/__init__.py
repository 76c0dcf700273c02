"""Local steps: each island trains by itself, and the islands merge in the background."""
