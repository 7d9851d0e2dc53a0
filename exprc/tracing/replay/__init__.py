"""Records a call as guards and steps, and compiles those into a function that runs none of the user's Python."""
