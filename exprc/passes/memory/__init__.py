"""These passes decide where each stored value lives, and in which order the launches may run."""
