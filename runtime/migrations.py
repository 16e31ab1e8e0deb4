"""Migrations."""

from typing import Any


def migrate_engine_metadata(fields: dict[str, Any]) -> dict[str, Any]:
    """Add the fields that an engine's metadata lacked in earlier formats. Format 2 was never released."""
    fields = {"format": 1} | fields  # The model.json of release 0.1.0 does not state the engine's format.
    if fields["format"] == 1:
        fields = {"network": "paper", "bfloat16": False, "gated_on_openvino": False} | fields
    if fields["format"] in (1, 3):
        fields = {"non_commercial": False, "probe_outputs": "", "probe_tolerance": 0.0} | fields
    return fields
