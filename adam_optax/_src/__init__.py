"""Implementation. Nothing here is public; docs/architecture.md describes the layout."""
