"""An adapter for each protocol. Nothing outside this package knows the envelope of a request or a reply."""
