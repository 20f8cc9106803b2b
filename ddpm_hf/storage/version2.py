"""Migrations from format version 2, which also apply to version 1 after its own."""

from typing import Any


def upgrade_progress(progress: dict[str, Any]) -> dict[str, Any]:
    """Keep the run's parameter groups, which its optimizer state depends on."""
    record = progress.get("record")
    return progress | {"group_by_name_only": True, "record": record and upgrade_record(record)}


def upgrade_record(record: dict[str, Any]) -> dict[str, Any]:
    """Mark a negative verdict as provisional, since that version's search missed shifted and cropped copies."""
    verdict = record.get("verdict")
    if verdict is None or verdict["memorised"]:
        return record
    return record | {"verdict": verdict | {"provisional": True}}
