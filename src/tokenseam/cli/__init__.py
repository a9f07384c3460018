"""A thin module per command."""
