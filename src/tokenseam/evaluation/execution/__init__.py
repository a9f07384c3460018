"""Runs evaluation requests on a model, in this process or on Ray workers, and stores the answers."""
