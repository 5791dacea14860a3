"""The models of a running gateway, and the requests that wait for them."""
