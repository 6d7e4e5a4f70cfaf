"""What is due, and which thread gets it.

To follow a run, read ``dispatcher`` (a trigger's pass), then ``engine`` (choose, claim, call, finish). The engine
asks ``selection`` which event of which ``backlog`` is next, sends the batch through ``commits``, and is itself called
by ``threads``.
"""
