"""A team's work on the user's folder, from the agents' checkouts to the final branch."""
