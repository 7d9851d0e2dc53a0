"""What the variables of a traced function hold."""
