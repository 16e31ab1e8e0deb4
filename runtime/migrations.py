"""Migrations of stored files: each function takes the parsed JSON of an older format and returns today's.

They are pure functions and import nothing of ours, so that a later change elsewhere cannot alter what an old file
means.
"""

from typing import Any


def migrate_manifest_format_1(manifest: dict[str, Any]) -> dict[str, Any]:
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
