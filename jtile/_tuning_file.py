"""The file of tuned plans: JSON, keyed by device and then by problem.

{"version": 1, "devices": {device: {problem: {"plan": {...}, "microseconds": 12.3}}}}
"""

from __future__ import annotations

import dataclasses
import fcntl
import functools
import json
import os
import pathlib
import warnings
from collections.abc import Mapping
from typing import Any

VERSION = 1

type Entries = dict[str, dict[str, dict[str, Any]]]


def path() -> pathlib.Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return pathlib.Path(
        os.environ.get("JTILE_TUNING_FILE") or f"{cache}/jtile/tuning.json"
    ).expanduser()


def read(file: pathlib.Path) -> Entries:
    """The entries of a file, which may not exist. Raises ValueError if it is damaged or newer."""
    try:
        content = json.loads(file.read_bytes())
        version = content["version"]
        if version == VERSION:
            for entry in (e for problems in content["devices"].values() for e in problems.values()):
                entry["plan"].keys()
            return content["devices"]
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"the tuning file {file} is damaged ({type(error).__name__}: {error}); repair or "
            "delete it, or set JTILE_TUNING_FILE to another"
        ) from None
    raise ValueError(
        f"the tuning file {file} has format version {version!r}, and this jtile reads {VERSION}; "
        "upgrade jtile, or set JTILE_TUNING_FILE to another"
    )


@functools.lru_cache(maxsize=4)
def _read_or_warn(file: pathlib.Path, identity: tuple[int, ...]) -> Entries:
    del identity  # It makes a changed file a new key.
    try:
        return read(file)
    except ValueError as error:
        warnings.warn(f"jtile is using default plans: {error}.", stacklevel=1)
        return {}


def lookup[P](device: str, problem: str, plan_type: type[P]) -> P | None:
    """The tuned plan for a problem, if there is one. A bad file never stops a model."""
    if not os.path.exists(file := path()):
        return None
    status = file.stat()
    entries = _read_or_warn(file, (status.st_ino, status.st_mtime_ns, status.st_size))
    if (entry := entries.get(device, {}).get(problem)) is None:
        return None
    try:
        plan: Any = plan_type(**entry["plan"])
        plan._check("tuning")
        return plan
    except (TypeError, ValueError) as error:
        warn_of_entry(problem, f"is damaged ({error})")
        return None


def warn_of_entry(problem: str, fault: str) -> None:
    warnings.warn(
        f"jtile is using a default plan: the entry for {problem!r} in the tuning file {path()} "
        f"{fault}; delete it, or run jtile.autotune again.",
        stacklevel=1,
    )


def save(device: str, winners: Mapping[str, tuple[Any, float]]) -> None:
    """Adds plans and their times. Writers take turns, and readers see the old file or the new."""
    file = path().resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{file}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        entries = read(file)
        for problem, (plan, microseconds) in winners.items():
            entry = {"plan": dataclasses.asdict(plan), "microseconds": round(microseconds, 2)}
            entries.setdefault(device, {})[problem] = entry
        with open(f"{file}.new", "w") as new:
            json.dump({"version": VERSION, "devices": entries}, new, indent=1)
            new.flush()
            os.fsync(new.fileno())
        os.replace(new.name, file)
