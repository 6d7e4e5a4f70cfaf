"""How a web request starts a pass: in a thread of the worker, or in a child process."""
