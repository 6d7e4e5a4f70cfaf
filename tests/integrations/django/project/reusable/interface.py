try:
    from django.tasks import default_task_backend, exceptions, signals, task
except ImportError:
    from django_tasks import default_task_backend, exceptions, signals, task

__all__ = ["InvalidTask", "default_task_backend", "exceptions", "signals", "task"]

InvalidTask = getattr(exceptions, "InvalidTask", None) or exceptions.InvalidTaskError
