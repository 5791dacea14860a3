"""A request's path: scheduler, pool of engines, relay, images and warm cache."""
