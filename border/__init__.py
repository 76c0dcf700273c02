"""Border ranks and their communicators, rails, and the setting up of links."""
