"""What makes a command start sooner. None of it is used in a program that imports tpinfer."""
