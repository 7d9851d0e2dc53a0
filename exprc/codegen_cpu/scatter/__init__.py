"""This package schedules and writes the scatter form, in which stores go through indices that may repeat."""
