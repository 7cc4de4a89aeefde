"""How the ranks of a job work together: what each does in a step, and the messages between them."""
