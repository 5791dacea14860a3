"""The HTTP face: routes, guards and the dashboard's files."""
