"""Generation and scoring on token ids: the requests, the interface of an engine, and the local engine."""
