"""The key names of the authors' checkpoints. They appear only here."""

from collections.abc import Collection

FIRST_KEY = "encoder.conv1.weight"


def _names() -> dict[str, str]:
    """Our module names, and the authors'."""
    names = {"encoder.resnet": "encoder", "saliency_head.out": "decoder.final_conv.3", "motion_head.out": "motion.6"}

    def unit(ours: str, theirs: str, conv: str = "con1x1") -> None:
        names.update({f"{ours}.conv": f"{theirs}.{conv}", f"{ours}.bn": f"{theirs}.bn"})

    for index in range(4):
        unit(f"encoder.reduce.{index}", f"encoder.reduce_conv{index + 2}")
    for role in ("query", "memory"):
        names.update({f"astm.{role}.{part}": f"kv_{role}_r5.{part}_conv" for part in ("key", "value")})
    unit("astm.reduce", "memory.memory_reduce")
    for stage, level in enumerate((4, 3, 2)):
        unit(f"decoder.{stage}.spatial", f"decoder.upsample_D{stage}", "conv")
        unit(f"decoder.{stage}.temporal", f"decoder.memory{level}", "conv")
        unit(f"decoder.{stage}.merge", f"decoder.D{stage + 1}")
        names[f"decoder.{stage}.fuse_query"] = f"decoder.fuse_Q{level}"
        names[f"decoder.{stage}.fuse_memory"] = f"decoder.fuse_M{level}"
    for ours, theirs, units in (("saliency_head", "decoder.final_conv", 1), ("motion_head", "motion", 2)):
        for index in range(units):
            names[f"{ours}.units.{index}.conv"] = f"{theirs}.{3 * index}"
            names[f"{ours}.units.{index}.bn"] = f"{theirs}.{3 * index + 1}"
    return names


_NAMES = _names()


def authors_key(key: str) -> str:
    """Their key for one of ours."""
    ours = next(name for name in _NAMES if key.startswith(f"{name}."))
    return _NAMES[ours] + key[len(ours) :]


def has_motion_head(keys: Collection[str]) -> bool:
    return any(key.startswith("motion.") for key in keys)


def backbone_of(keys: Collection[str]) -> str:
    blocks = len({key.split(".")[2] for key in keys if key.startswith("encoder.layer3.")})
    if "encoder.layer1.0.conv3.weight" in keys:
        return "resnet101" if blocks > 6 else "resnet50"
    return "resnet34" if blocks > 2 else "resnet18"
