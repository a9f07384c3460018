"""The syntaxes in which models write a call's arguments. Each is learned from samples, read, and put as a grammar."""
