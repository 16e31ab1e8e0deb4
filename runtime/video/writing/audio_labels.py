"""Copying an audio track's language and dispositions, by which a player chooses the track to play."""

import io
from functools import cache
from typing import Any

import av

# The dispositions that FFmpeg can store in each format. In MP4, `captions` and `descriptions` come with the two kinds
# of impairment.
_STORED_DISPOSITIONS = {
    "mp4": ("default", "forced", "dub", "comment", "hearing_impaired", "captions", "visual_impaired", "descriptions"),
    "mov": ("default",),
    "webm": ("default", "forced"),
}
# ISO 639-2 has two codes for some languages. For MOV, FFmpeg accepts only one of them, or a code of its own.
_MOV_LANGUAGES = {
    "bod": "tib", "cym": "wel", "cze": "ces", "deu": "ger", "ell": "gre", "eus": "baq", "fre": "fra", "gle": "iri",
    "hye": "arm", "isl": "ice", "kat": "geo", "mkd": "mac", "msa": "may", "mya": "bur", "nld": "dut", "rum": "ron",
    "slo": "slk", "sqi": "alb", "swe": "sve", "zho": "chi",
}  # fmt: skip


def copy_labels(source: av.AudioStream, output: Any, container_format: str) -> list[str]:
    """Label the `output` stream like `source`. Return a description of each label that the format cannot store."""
    output.disposition = source.disposition.value
    lost_labels = [
        f"disposition {flag.name}"
        for flag in type(source.disposition)
        if flag in source.disposition and flag.name not in _STORED_DISPOSITIONS[container_format]
    ]
    if source.language not in (None, "", "und"):
        language = str(source.language)
        code = _MOV_LANGUAGES.get(language, language) if container_format == "mov" else language
        output.metadata["language"] = code
        if container_format != "webm" and not _stores_language(container_format, code):
            lost_labels.append(f"language {language!r}")
    return lost_labels


@cache
def _stores_language(container_format: str, code: str) -> bool:
    """Return whether an MP4 or MOV header keeps this language. FFmpeg silently drops a code that it does not know."""
    header = io.BytesIO()
    with av.open(header, "w", format=container_format, options={"movflags": "empty_moov"}) as trial:
        trial.add_stream("aac").metadata["language"] = code
        trial.start_encoding()
    header.seek(0)
    with av.open(header) as written:
        return written.streams[0].language is not None
