"""One model's llama-server: starting it, talking to it, and restarting it when it fails.

Read `supervisor.py` first, and then `instance.py`. Only `client.py` knows the engine's paths. This
package never decides which request runs, or which model is loaded.
"""
