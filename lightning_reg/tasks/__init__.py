"""What is learnt, a task a file."""
