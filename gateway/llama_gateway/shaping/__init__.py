"""Pure functions from the request that came to the request that is sent."""
