"""bgops in a Django project. Add `"bgops.django"` to `INSTALLED_APPS`."""

from bgops.django.migration_operations import Enqueue, EnsureFinished
from bgops.django.querysets import delete, update

__all__ = ["Enqueue", "EnsureFinished", "delete", "update"]
