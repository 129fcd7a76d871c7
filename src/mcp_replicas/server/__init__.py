"""One replica: gunicorn (serve.py), the ASGI app (app.py), and the parts of each worker process (worker.py)."""
