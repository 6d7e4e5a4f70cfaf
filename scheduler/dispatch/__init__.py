"""What is due, and which thread gets it.

To follow a run, read ``dispatcher`` (a trigger's pass) and then ``engine``, whose loop has ``lanes`` choose the next
events and sends them to the store in one ``commit`` with the runs that have ended.
"""
