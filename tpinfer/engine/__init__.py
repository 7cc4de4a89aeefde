"""The long-lived core, and the client through which every front end uses it."""
