"""Django's migrations for this app. The store has its own."""
