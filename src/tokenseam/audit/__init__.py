"""`tokenseam check`. Its probes lie in model/, against/ and server/, in one module for each class of fault."""
