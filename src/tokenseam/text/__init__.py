"""The only place that converts between text and tokens."""
