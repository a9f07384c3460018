"""The page for chatting in a browser: its files, and the routes that only it uses."""
