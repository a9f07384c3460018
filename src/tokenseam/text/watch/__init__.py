"""The watcher: an output's text as it streams, with its stops, bans and grammar."""
