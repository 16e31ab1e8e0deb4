"""The colour spaces that must be mapped to be shown, by ITU-T H.273's numbers, which FFmpeg and HEIF share."""

HDR_TRANSFERS = (16, 18)  # PQ and HLG.
WIDE_PRIMARIES = (9, 11, 12)  # BT.2020 and the two P3s.
