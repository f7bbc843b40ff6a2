"""From config files and flags to the plan of a run."""
