"""A web worker for Windows, where gunicorn does not run: waitress, until standard input is closed."""

import sys
import threading

from waitress import create_server

from examples.race.site import app

if __name__ == "__main__":
    server = create_server(app, host="127.0.0.1", port=0)
    threading.Thread(target=server.run, daemon=True).start()
    print(server.effective_port, flush=True)
    sys.stdin.read()
