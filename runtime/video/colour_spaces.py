"""The colour spaces that must be mapped to be shown, by ITU-T H.273's numbers, which FFmpeg and HEIF share."""

HDR_TRANSFERS = (16, 18)  # PQ and HLG.
BT2020 = 9
WIDE_PRIMARIES = (BT2020, 11, 12)  # 11 is DCI-P3, and 12 is Display P3.
