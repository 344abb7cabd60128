"""Ways to look at a call: its plan, pictures of its variant, its weights and their statistics."""
