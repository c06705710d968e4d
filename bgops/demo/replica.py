"""The demo's registry, which copies the folder `uploads` to `replica`. Its runners import this module."""

from hashlib import sha256
from pathlib import Path

from bgops.db.session import Connection
from bgops.demo.stage import Stage
from bgops.registry.definition import Registry

uploads = Registry("upload_registry", source="uploads.id", database="sec")


@uploads.sync
def copy(key: int) -> None:
    Path(f"replica/{key}").write_bytes(Path(f"uploads/{key}").read_bytes())


@uploads.verify
def matches(key: int) -> bool:
    original, copied = (sha256(Path(f"{folder}/{key}").read_bytes()) for folder in ("uploads", "replica"))
    return original.digest() == copied.digest()


def copy_and_damage(stage: Stage) -> None:
    folder = stage.config.parent
    for name in ("uploads", "replica"):
        (folder / name).mkdir()
    for key in range(1, 201):
        (folder / f"uploads/{key}").write_text(f"upload {key}\n")
    with Connection(stage.urls["sec"]) as connection:
        uploads.create(connection.driver)
    stage.bgops("schedule", "--import", __name__, "--database", "sec")
    stage.say("# Damage the copy of file 7, and have every copy checked again.")
    (folder / "replica/7").write_text("damaged\n")
