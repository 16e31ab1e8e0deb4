"""Migrations of stored files: each function takes the parsed content of an older format and returns today's.

They are pure functions and import nothing of ours, so that a later change elsewhere cannot alter what an old file
means.
"""

from typing import Any


def migrate_engine_metadata(fields: dict[str, Any]) -> dict[str, Any]:
    """Add the fields that an engine's metadata lacked in formats 1 and 3. Format 2 was never released.

    The field `format` keeps the number of the file's own format.
    """
    fields = {"format": 1} | fields  # The model.json of release 0.1.0 does not state the engine's format.
    if fields["format"] == 1:
        fields = {"network": "paper", "bfloat16": False, "gated_on_openvino": False} | fields
    if fields["format"] in (1, 3):
        fields = {"non_commercial": False, "probe_outputs": "", "probe_tolerance": 0.0} | fields
    return fields


def migrate_training_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert a training run's `state.pt` from format 1, which release 0.1.0 wrote, to format 2."""
    if state["format"] != 1:
        return state
    # These options did not exist yet, so they count as not given.
    not_given = dict.fromkeys(["network", "teacher", "teacher_backbone_file", "shallow_file"], "None")
    # That release rounded the amount of held-out data down even when fine-tuning, and the run must keep its split.
    position = state["position"] | {"rounds_holdout_down": True}
    return state | {"format": 2, "settings": state["settings"] | not_given, "position": position}


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Convert a batch output's manifest from format 1, which release 0.1.0 wrote, to format 2.

    That release had no refinement, so its outputs are raw. It also stored unset options as null, which format 2 omits.
    Its fingerprints of the input and output are `[file count, bytes, latest modification time]`. They pass through
    unchanged, because today's checksums cannot be computed from them.

    Format 1 is recognised by the missing `raw` setting and not by its number, because some manifests were rewritten as
    format 2 with their old settings. Any other manifest is returned as it is.
    """
    settings = manifest.get("settings")
    if not isinstance(settings, dict) or "raw" in settings:
        return manifest
    given = {name: value for name, value in settings.items() if value is not None}
    return manifest | {"format": 2, "settings": given | {"raw": True}}
