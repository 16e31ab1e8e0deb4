"""What an export starts from: the network, its deployment form and the footage."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from calibration import footage
from calibration.footage import Footage
from mamnet import checkpoint, pretrained
from mamnet.base import Network
from runtime import InputError
from runtime.spec import Spec

from .deploy import deploy
from .forms.common import Deployed
from .options import Options
from .report import NON_COMMERCIAL


@dataclass(frozen=True)
class Blueprint:
    """`module` is the deployment form of `network`, and `spec` describes the engines that will be made of it."""

    options: Options
    network: Network
    module: Deployed
    spec: Spec
    footage: Footage | None


def load_blueprint(options: Options, say: Callable[[str], None]) -> Blueprint:
    ckpt, backbone_file = (Path(path) if path else None for path in (options.ckpt, options.backbone_file))
    if ckpt is None:
        say("Using the lite network's weights, as there is no --ckpt.")
    network = pretrained.load_network(ckpt, backbone_file)
    if network.non_commercial:
        say(NON_COMMERCIAL)
    if options.share_deep > 1 and Spec(network=network.name).has_key_frames:
        say(f"The {network.name} network shares its deep features already, so --share-deep changes nothing.")
        options = replace(options, share_deep=1, tolerance=options.tolerance if options.int8 else None)
    if options.motion and network.motion_head is None:
        raise InputError(f"{ckpt} has no motion head. Leave --motion out, or give a checkpoint that has one.")
    clips = None
    if options.calib:
        say("Choosing clips from the footage.")
        paths = [Path(path) for path in options.calib]
        clips = footage.choose(paths, options.size, calibrate=options.int8, moving=options.share_deep > 1)
    module = deploy(network, options.size, options.motion, options.stream, options.share_deep)
    spec = Spec(
        size=options.size,
        max_batch=options.max_batch,
        precision=options.precision,
        motion=options.motion,
        state_size=module.state_size,
        share_deep=options.share_deep,
        network=network.name,
        backbone=network.backbone,
        weights=checkpoint.digest(checkpoint.state_of(network))[:16],
    )
    return Blueprint(options, network, module, spec, clips)
